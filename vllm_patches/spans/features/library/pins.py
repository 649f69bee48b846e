"""Pins: leases that no request owns, so that a document is never evicted."""

from dataclasses import dataclass, field

from vllm_patches.spans.engine.pool import Pool
from vllm_patches.spans.engine.source import Source
from vllm_patches.spans.engine.sources import Sources
from vllm_patches.spans.features.library.catalogue import Entry

# A document that can be spliced takes at most half the pool, so any can be preloaded beside the pins.
MAX_SHARE = 0.5


@dataclass(eq=False)
class Pin:
    """
    calls: those under way that asked for it. It goes with the last of them, unless one has succeeded.
    source: None until the document is preloaded, and while its blocks are given up.
    """

    entry: Entry
    num_blocks: int
    calls: set[str] = field(default_factory=set)
    is_confirmed: bool = False
    source: Source | None = None


class Pins:
    def __init__(self, pool: Pool, sources: Sources) -> None:
        self._num_groups, self._sources = pool.num_groups, sources
        self.max_blocks = int(MAX_SHARE * pool.num_usable_blocks)
        self.num_blocks = 0
        self.by_id: dict[str, Pin] = {}

    def add(self, entry: Entry, call_id: str) -> None:
        if entry.id not in self.by_id:
            pin = self.by_id[entry.id] = Pin(entry, self._num_groups * len(entry.document.own_hashes))
            self.num_blocks += pin.num_blocks
            entry.num_holds += 1
        self.by_id[entry.id].calls.add(call_id)

    def end_call(self, entry: Entry, call_id: str, succeeded: bool) -> None:
        pin = self.by_id.get(entry.id)
        if pin and call_id in pin.calls:
            pin.calls.remove(call_id)
            pin.is_confirmed |= succeeded
            if not pin.is_confirmed and not pin.calls:
                self.remove(entry)

    def unpin(self, entry: Entry) -> None:
        """A call that is under way may still pin it."""
        if pin := self.by_id.get(entry.id):
            pin.is_confirmed = False
            if not pin.calls:
                self.remove(entry)

    def remove(self, entry: Entry) -> None:
        if pin := self.by_id.pop(entry.id, None):
            self.give_up_blocks(pin)
            self.num_blocks -= pin.num_blocks
            entry.num_holds -= 1

    def preloaded(self, entry: Entry) -> None:
        """Call this while the document's source is leased and whole."""
        if (pin := self.by_id.get(entry.id)) and not pin.source:
            pin.source = self._sources.lease(entry.document)

    def give_up_blocks(self, pin: Pin) -> None:
        """They keep their contents until vLLM evicts them, which it does last."""
        if pin.source:
            self._sources.release(pin.source)
            pin.source = None
