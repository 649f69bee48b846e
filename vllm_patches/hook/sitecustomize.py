"""Imports `vllm_patches` when vLLM is imported, and runs the `sitecustomize` that this one hides.

Every Python under the hook runs this file, so it imports nothing that is not loaded already.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


def arm() -> None:
    try:
        import vllm_patches  # noqa: F401
    except ModuleNotFoundError as error:
        # PYTHONPATH also reaches the Pythons of other environments.
        problem = f"{sys.executable} has no module {error.name}, so vLLM runs unpatched; install vllm-patches"
        if os.environ.get("VLLM_PATCHES_STRICT", "").strip(" \t\r\n'\"").lower() in (
            "1",
            "true",
            "yes",
            "on",
        ):
            raise RuntimeError(f"VLLM_PATCHES_STRICT is on, and {problem}") from None
        print(f"WARNING [vllm-patches] {problem}", file=sys.stderr)


class _Loader:
    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        module.__loader__ = self._loader
        if module.__spec__:
            module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        arm()


class _Finder:
    """It acts in the loader, because libraries often look for vLLM without importing it."""

    searching = False

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name != "vllm" or self.searching or "vllm_patches" in sys.modules:
            return None
        from importlib.util import find_spec

        self.searching = True
        try:
            spec: Any = find_spec(name)
        finally:
            self.searching = False
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader)
        return spec


def _run_the_next_sitecustomize() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    this = sys.modules.pop("sitecustomize", None)
    try:
        import sitecustomize  # noqa: F401
    except ModuleNotFoundError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        # importlib expects to find a module under this name when we return.
        if this:
            sys.modules.setdefault("sitecustomize", this)


if __name__ != "vllm_patches.hook.sitecustomize":
    sys.meta_path.insert(0, _Finder())
    _run_the_next_sitecustomize()
    if "vllm" in sys.modules:
        arm()
