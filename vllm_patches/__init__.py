"""Small, guarded patches for vLLM. Importing this package arms the enabled ones."""

import re as _re
import sys as _sys

from vllm_patches.core.notes import note
from vllm_patches.core.patch import NotNeeded, Patch, Status, Target, Unsupported
from vllm_patches.core.registry import registry as _registry
from vllm_patches.core.settings import Setting
from vllm_patches.hook import hide_from_imports as _hide_the_hook
from vllm_patches.patches import BUILT_IN as _BUILT_IN

__all__ = [
    "NotNeeded",
    "Patch",
    "Setting",
    "Status",
    "Target",
    "Unsupported",
    "apply_all",
    "note",
    "register",
    "revert_all",
    "status",
]


def apply_all() -> list[Status]:
    """Read the toggles afresh and arm each enabled patch. A malformed setting raises ValueError."""
    return _registry.apply_all()


def status() -> list[Status]:
    """Where each patch stands in this process."""
    return _registry.status()


def revert_all() -> None:
    """Put every original object back. `apply_all()` arms the patches again."""
    _registry.revert_all()


def register(patch: Patch) -> Patch:
    """Add a patch of your own to this process, and arm it if it is enabled."""
    _registry.register(patch)
    return patch


def _is_run_as_a_command() -> bool:
    """While `python -m X` imports X's package, `argv[0]` is "-m", and only `orig_argv` has the name X."""
    argv, original = _sys.argv, _sys.orig_argv
    if argv[:1] != ["-m"] or len(original) < len(argv):
        return False
    return bool(_re.fullmatch(r"(-\w*m)?vllm_patches", original[-len(argv)]))


_hide_the_hook()
for _patch in _BUILT_IN:
    _registry.register(_patch)
if not _is_run_as_a_command():
    apply_all()
