"""Keeping sources and approximate blocks out of vLLM's KV events.

Routers index these events by their tokens. They would take our blocks for exact ones, and predict prefix hits
that the engine cannot give.
"""

from collections.abc import Callable, Iterable
from typing import Any

from vllm_patches.spans.hooks.engine.listener import Listener
from vllm_patches.spans.planning.keys import EXPENDABLE_SUFFIX, HASH_SUFFIX

# The fields of an event that have an entry for each block.
_PER_BLOCK = ("block_hashes", "extra_keys", "lookahead_token_ids")
_SUFFIXES = (HASH_SUFFIX, EXPENDABLE_SUFFIX)
_SUFFIXES_AS_NUMBERS = {int.from_bytes(suffix, "big") for suffix in _SUFFIXES}


class KvEvents(Listener):
    def start(self) -> None:
        self.wrap(self.scheduler.kv_cache_manager, "take_events", _take_events)
        if self.scheduler.connector is not None:
            # A connector has events of its own, for what enters and leaves its tiers.
            self.wrap(self.scheduler.connector, "take_events", _take_events)


def _take_events(original: Callable[[], Iterable[Any]]) -> list[Any]:
    return list(filter(_drop_our_blocks, original()))


def _drop_our_blocks(event: Any) -> bool:
    """Returns whether anything is left. In an event, exact blocks always come before ours."""
    hashes = getattr(event, "block_hashes", None) or ()
    num_ours = sum(map(_is_ours, hashes))
    if not num_ours:
        return True
    num_exact = len(hashes) - num_ours
    if hasattr(event, "token_ids"):
        event.token_ids = event.token_ids[: max(len(event.token_ids) - num_ours * event.block_size, 0)]
    for name in _PER_BLOCK:
        if entries := getattr(event, name, None):
            setattr(event, name, entries[:num_exact])
    return num_exact > 0


def _is_ours(block_hash: bytes | int) -> bool:
    return (
        block_hash.endswith(_SUFFIXES)
        if isinstance(block_hash, bytes)
        else block_hash in _SUFFIXES_AS_NUMBERS
    )
