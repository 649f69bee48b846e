"""What vLLM's RAM tier holds, and taking blocks out of it.

vLLM has a call for neither: its lookup would bring files into RAM, and it removes only by eviction. So this
reads the tier's index. An object store or a peer is never reached.
"""

import contextlib
import glob
import os
from collections.abc import Sequence
from typing import Any

from vllm_patches.spans.engine.backing import Removal
from vllm_patches.spans.engine.source import Tier
from vllm_patches.spans.features.offloading.interfaces import OlderRamTier, RamTier
from vllm_patches.spans.hooks import compat
from vllm_patches.spans.interfaces import missing_attributes


def configured(manager: Any) -> list[Tier]:
    kinds = set(map(_kind, [_primary(manager), *_secondary(manager)]))
    return [tier for tier in Tier if tier in kinds]


def file_tiers(manager: Any) -> list[Any]:
    return [tier for tier in _secondary(manager) if _kind(tier) is Tier.DISK]


def has_files_for_workers(manager: Any) -> bool:
    """Then the workers read them straight into the KV cache."""
    return _kind(_primary(manager)) is Tier.DISK


def holding(manager: Any, keys: Sequence[bytes]) -> list[Tier]:
    with _lock(manager):
        chunks = map(tier._policy.get, keys) if _is_ram(tier := _primary(manager)) else [None]
        return [Tier.RAM] if all(chunk is not None and chunk.is_ready for chunk in chunks) else []


def remove(manager: Any, keys: Sequence[bytes]) -> Removal:
    with _lock(manager):
        tier = _primary(manager)
        num_removed, num_left = _remove_from_ram(tier, keys) if _is_ram(tier) else (0, len(keys))
    # What is left is on its way into or out of RAM, and may yet be written to any other tier.
    left_in = [one for one in configured(manager) if num_left or one is Tier.REMOTE]
    return Removal([Tier.RAM] * bool(num_removed), left_in)


def unlink_shared_memory(manager: Any) -> None:
    """Every process has mapped the RAM tier by now. Without its names it is freed however they end."""
    if path := getattr(getattr(_primary(manager), "_mmap_region", None), "mmap_path", None):
        for name in (path, *glob.glob(f"{glob.escape(path)}.[0-9]*")):
            with contextlib.suppress(OSError):
                os.remove(name)


def _primary(manager: Any) -> Any:
    return getattr(manager, "primary_tier", manager)


def _secondary(manager: Any) -> Sequence[Any]:
    return getattr(manager, "secondary_tiers", ())


def _lock(manager: Any) -> Any:
    return getattr(manager, "lock", contextlib.nullcontext())


def _kind(tier: Any) -> Tier:
    if hasattr(tier, "_policy"):
        return Tier.RAM
    return Tier.DISK if hasattr(getattr(tier, "file_mapper", None), "get_file_name") else Tier.REMOTE


def _is_ram(tier: Any) -> bool:
    return any(not missing_attributes((protocol, tier)) for protocol in (RamTier, OlderRamTier))


def _remove_from_ram(tier: Any, keys: Sequence[bytes]) -> tuple[int, int]:
    """Returns how many chunks were removed, and how many are left."""
    chunks = {key: chunk for key in keys if (chunk := tier._policy.get(key)) is not None}
    compat.remove_chunks(tier, chunks)
    num_left = sum(tier._policy.get(key) is not None for key in chunks)
    return len(chunks) - num_left, num_left
