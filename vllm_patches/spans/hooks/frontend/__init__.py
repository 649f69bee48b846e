"""The process that takes requests: an API server, or the caller of `LLM`."""
