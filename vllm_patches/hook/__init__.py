"""The folder that goes on PYTHONPATH. Anything put here becomes a top-level module."""

import os
import sys
from importlib.machinery import FileFinder


def hide_from_imports() -> None:
    """Once the package is imported the hook has no more to do, and its `vllm.py` must not pass for vLLM."""
    for folder in sys.path:
        if os.path.normpath(folder).endswith(os.path.join("vllm_patches", "hook")):
            # A finder with no loaders finds nothing.
            sys.path_importer_cache[folder] = FileFinder(folder)
