"""The hook's second way in, for a Python that did not run our `sitecustomize`.

Python runs only the first `sitecustomize` on its path. A launcher such as `opentelemetry-instrument` puts its
own before ours, and does not call the next. Ours would have taken this folder off the path, so `import vllm`
arrives here only in that case. This file then gives way to the real vLLM, and arms the patches.
"""

import importlib.util
import os
import sys
from importlib.machinery import FileFinder
from typing import Any


def _give_way_to_vllm() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    # Hidden and not removed: a spawned process inherits `sys.path`, and needs this file in its turn.
    for folder in sys.path:
        if os.path.abspath(folder) == here:
            sys.path_importer_cache[folder] = FileFinder(folder)
    # The importer returns whatever it finds under this name when this file ends.
    del sys.modules["vllm"]
    importlib.import_module("vllm")

    # Loaded by path, because this Python may lack the package. Under this name it only defines functions.
    spec: Any = importlib.util.spec_from_file_location(
        "vllm_patches.hook.sitecustomize", os.path.join(here, "sitecustomize.py")
    )
    hook = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(hook)
    hook.arm()


if __name__ == "vllm":
    _give_way_to_vllm()
