"""The engine's process, which runs vLLM's scheduler."""
