"""The folder that goes on PYTHONPATH. Anything else put here would become a top-level module."""
