"""Checks against other vLLM releases. Run them through the Makefile."""
