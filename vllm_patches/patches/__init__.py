"""The patches that ship with the package, each a declaration and the parts that it names."""

from vllm_patches.core.patch import Patch
from vllm_patches.patches import device_sync, span_cache, splitting_ops, workspace_buffer

BUILT_IN: tuple[Patch, ...] = (
    workspace_buffer.PATCH,
    splitting_ops.PATCH,
    device_sync.PATCH,
    span_cache.PATCH,
)
