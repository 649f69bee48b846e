"""Whether a patch fits the installed vLLM: by release number, and by real signature."""

import functools
import inspect
import re
import sys
from pathlib import Path
from typing import Any

from vllm_patches.core.imports import module_exists, search_path
from vllm_patches.core.patch import Patch, Target, Unsupported
from vllm_patches.core.signatures import signature_of, wrapper_misfit

UPGRADE = "upgrade the patch, or use a vLLM release that it supports"


def vllm_version() -> str | None:
    """From the package itself and not its distribution, which vendors rename. Does not import vLLM."""
    if version := getattr(sys.modules.get("vllm"), "__version__", None):
        return str(version)
    for folder in search_path("vllm") or ():
        file = Path(folder, "_version.py")
        if file.is_file() and (
            found := re.search(r"__version__ = .*?['\"](.+?)['\"]", file.read_text("utf-8"))
        ):
            return found[1]
    return None


def release_of(version: str | None) -> tuple[int, ...] | None:
    """The release number, or None for a build from source, whose number says nothing reliable."""
    found = re.match(r"v?(\d+)\.(\d+)(?:\.(\d+))?([^+]*)", version or "")
    if not found or "dev" in found[4]:
        return None
    return tuple(int(part or 0) for part in found.groups()[:3])


@functools.cache
def in_range(release: tuple[int, ...], versions: str) -> bool:
    if not versions:
        return True
    from packaging.specifiers import SpecifierSet

    return ".".join(map(str, release)) in SpecifierSet(versions)


def check_patch(patch: Patch, version: str | None) -> str:
    """Raise `Unsupported`, or return a caveat (empty if the release is a known one)."""
    for module in ("vllm", *patch.requires):
        if not module_exists(module):
            raise Unsupported(f"{module} is not installed; install it, or set {patch.toggle}=0")
    if patch.check:
        patch.check()
    release = release_of(version)
    if release is None:
        return f"vLLM's version ({version or 'none'}) names no release, so signatures decided"
    if not in_range(release, patch.versions):
        raise Unsupported(
            f"it needs vLLM {patch.versions}, and this is {version}; change vLLM, or set {patch.toggle}=0"
        )
    tested = release_of(patch.tested)
    if tested and release[:2] > tested[:2]:
        return f"vLLM {version} is newer than the tested {patch.tested}, so signatures decided"
    return ""


def is_declared_for(target: Target, version: str | None) -> bool:
    release = release_of(version)
    return release is None or in_range(release, target.versions)


def may_be_absent(target: Target, version: str | None) -> bool:
    """On an unknown release, a target that only some releases have cannot be demanded."""
    return target.optional or (bool(target.versions) and release_of(version) is None)


def check_signature(target: Target, original: Any) -> None:
    if not (target.params or target.wrap):
        return
    if isinstance(original, functools.cached_property):
        original = original.func
    function = getattr(original, "fget", None) or getattr(original, "__func__", original)
    # Without `params`, an original that does not tell its signature can still be wrapped.
    signature = inspect.signature(function) if target.params else signature_of(function)
    if signature and (problem := misfit(target, signature)):
        raise Unsupported(f"{problem}; {UPGRADE}")


def misfit(target: Target, original: inspect.Signature) -> str:
    """Why the target cannot change a function with this signature. Empty if it can."""
    if missing := [name for name in target.params if name not in original.parameters]:
        return f"{target} has no parameter {', '.join(missing)}"
    wrapper = signature_of(target.wrapper())
    problem = wrapper_misfit(original, wrapper, target.params) if wrapper else ""
    return problem and f"{target} {problem}"
