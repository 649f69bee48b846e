"""Small, guarded patches for vLLM. Importing this package arms the enabled ones."""

from vllm_patches.core.notes import note
from vllm_patches.core.patch import NotNeeded, Patch, Status, Target, Unsupported
from vllm_patches.core.registry import registry as _registry
from vllm_patches.core.settings import Setting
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


for _patch in _BUILT_IN:
    _registry.register(_patch)
apply_all()
