"""Wrappers and typed adapters: the only part of the span cache that imports vLLM or reads its objects."""
