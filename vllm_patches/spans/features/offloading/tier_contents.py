"""What vLLM's offloading tiers hold, and taking blocks out of them.

vLLM has a call for neither: its lookup would bring files into RAM, and it removes only by eviction. So this
reads the RAM tier's index and the file tiers' folders. A tier of any other kind is never reached.
"""

import contextlib
import os
from collections.abc import Collection, Sequence
from typing import Any

from vllm_patches.spans.engine.backing import Removal
from vllm_patches.spans.engine.source import Tier
from vllm_patches.spans.features.offloading.interfaces import OlderRamTier, RamTier
from vllm_patches.spans.hooks import compat
from vllm_patches.spans.interfaces import missing_attributes


def configured(manager: Any) -> list[Tier]:
    return _in_order(set(map(_kind, _tiers(manager))))


def holding(manager: Any, keys: Sequence[bytes]) -> list[Tier]:
    with _lock(manager):
        return _in_order({_kind(tier) for tier in _tiers(manager) if _holds(tier, keys)})


def remove(manager: Any, keys: Sequence[bytes]) -> Removal:
    removed_from: set[Tier] = set()
    left_in: set[Tier] = set()
    with _lock(manager):
        for tier in _tiers(manager):
            if _is_ram(tier):
                num_removed, num_left = _remove_from_ram(tier, keys)
                # Those are on their way into or out of RAM, and may yet be written to any other tier.
                left_in.update(configured(manager) if num_left else ())
            else:
                num_removed, num_left = _remove_files(tier, keys) if _is_folder(tier) else (0, len(keys))
                left_in.update([_kind(tier)] if num_left else ())
            removed_from.update([_kind(tier)] if num_removed else ())
    return Removal(_in_order(removed_from), _in_order(left_in))


def _in_order(tiers: Collection[Tier]) -> list[Tier]:
    return [tier for tier in Tier if tier in tiers]


def _tiers(manager: Any) -> list[Any]:
    return [getattr(manager, "primary_tier", manager), *getattr(manager, "secondary_tiers", ())]


def _lock(manager: Any) -> Any:
    return getattr(manager, "lock", contextlib.nullcontext())


def _kind(tier: Any) -> Tier:
    return Tier.RAM if hasattr(tier, "_policy") else Tier.DISK if _is_folder(tier) else Tier.REMOTE


def _is_ram(tier: Any) -> bool:
    return _is_a(RamTier, tier) or _is_a(OlderRamTier, tier)


def _is_a(protocol: type, tier: Any) -> bool:
    return not missing_attributes((protocol, tier))


def _is_folder(tier: Any) -> bool:
    return hasattr(getattr(tier, "file_mapper", None), "get_file_name")


def _holds(tier: Any, keys: Sequence[bytes]) -> bool:
    if _is_ram(tier):
        return all(chunk is not None and chunk.is_ready for chunk in map(tier._policy.get, keys))
    # Only the ends, since the engine waits for this, and a folder may be on another machine.
    ends = (keys[0], keys[-1])
    return _is_folder(tier) and all(os.path.exists(tier.file_mapper.get_file_name(key)) for key in ends)


def _remove_from_ram(tier: Any, keys: Sequence[bytes]) -> tuple[int, int]:
    """Returns how many chunks were removed, and how many are left."""
    chunks = {key: chunk for key in keys if (chunk := tier._policy.get(key)) is not None}
    compat.remove_chunks(tier, chunks)
    num_left = sum(tier._policy.get(key) is not None for key in chunks)
    return len(chunks) - num_left, num_left


def _remove_files(tier: Any, keys: Sequence[bytes]) -> tuple[int, int]:
    paths = list(filter(os.path.exists, map(tier.file_mapper.get_file_name, keys)))
    if getattr(getattr(tier, "access_mode", None), "can_write", True):
        for path in paths:
            with contextlib.suppress(OSError):
                os.remove(path)
    num_left = sum(map(os.path.exists, paths))
    return len(paths) - num_left, num_left
