"""The engine's process: admission, each request's state and the stored spans. It imports no vLLM."""
