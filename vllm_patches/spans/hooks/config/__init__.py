"""Wherever an engine's configuration is built."""
