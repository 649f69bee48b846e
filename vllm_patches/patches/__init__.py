"""The patches that ship with the package, each a declaration and the parts that it names."""

from vllm_patches.core.patch import Patch
from vllm_patches.patches import (
    api_key_header,
    api_key_routes,
    device_sync,
    lora_reload,
    rank_affinity,
    reasoning_content,
    service_links,
    span_cache,
    splitting_ops,
    stop_after_reasoning,
    strict_roles,
    workspace_buffer,
)

BUILT_IN: tuple[Patch, ...] = (
    workspace_buffer.PATCH,
    splitting_ops.PATCH,
    device_sync.PATCH,
    span_cache.PATCH,
    strict_roles.PATCH,
    api_key_header.PATCH,
    service_links.PATCH,
    lora_reload.PATCH,
    api_key_routes.PATCH,
    stop_after_reasoning.PATCH,
    reasoning_content.PATCH,
    rank_affinity.PATCH,
)
