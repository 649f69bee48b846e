"""The registry. Nothing here knows a particular patch, or imports vLLM or torch."""
