"""Keeps the catalogue up to date with what requests store, and the gauges with the catalogue."""

import time
from collections import Counter, deque
from collections.abc import Sequence

from vllm_patches.core.log import logger
from vllm_patches.spans.engine.admission import Admission
from vllm_patches.spans.engine.interfaces import Request
from vllm_patches.spans.engine.request_state import RequestState
from vllm_patches.spans.features.library.catalogue import Catalogue, Entry, span_id
from vllm_patches.spans.features.library.derived import DerivedBlocks
from vllm_patches.spans.hooks.engine.cached_blocks import CachedBlocks
from vllm_patches.spans.interfaces import Block
from vllm_patches.spans.planning.keys import Document
from vllm_patches.spans.settings import DEBUG, TRANSIENT_SALT

# For documents that have left the pool. A token costs about 10 bytes here.
MAX_ABSENT_TOKENS = 1 << 23


class CatalogueUpdater:
    """Only with `can_remove` does it remember what has left the pool, and what was derived from what."""

    def __init__(
        self, admission: Admission, cached: CachedBlocks, counts: Counter[str], can_remove: bool
    ) -> None:
        self._admission, self._counts, self._can_remove = admission, counts, can_remove
        self.cached = cached
        self.catalogue = Catalogue(cached, counts, MAX_ABSENT_TOKENS if can_remove else 0)
        self.derived = DerivedBlocks(admission.pool.block_sizes.by_group)
        self._reported_gauges, self._debug = (0, 0, 0, 0), DEBUG.read()
        # For another thread to take. If the disk hangs, the earliest uses are not entered.
        self.used: deque[Entry] = deque(maxlen=1 << 16)

    def note(self, request: Request, document: Document) -> Entry:
        if entry := self.catalogue.by_key.get(document.key):
            self.catalogue.may_have_arrived(entry)
            return entry
        text = document.tokens[len(self._admission.anchor) :]
        entry = self.catalogue.note(
            span_id(request.extra_hash_keys, text), request.cache_salt, document, len(text)
        )
        self._use(entry)
        return entry

    def spliced(self, request: Request, document: Document, is_hit: bool) -> None:
        entry = self.note(request, document)
        entry.hits += is_hit
        if self._debug:
            logger.info(
                "span_cache: request %s: %s %s", request.request_id, entry.id, "hit" if is_hit else "miss"
            )
        self._use(entry)

    def _use(self, entry: Entry) -> None:
        entry.last_used = time.time()
        if self._can_remove and not (entry.salt or "").startswith(TRANSIENT_SALT):
            self.used.append(entry)

    def leaves_blocks(self, state: RequestState) -> None:
        """The request is about to end or be preempted. It may have stored sources that it has not spliced."""
        for document in state.plan.documents.values():
            self.note(state.request, document)
        if self._can_remove and state.plan.is_approximate:
            self.derived.record(state.plan, state.request.block_ids())

    def handed_out(self, blocks: Sequence[Block]) -> None:
        if self.catalogue.entries or self._can_remove:
            self.catalogue.handed_out(blocks)
            self.derived.handed_out(blocks)

    def update_gauges(self, num_pins: int = 0, num_pinned_blocks: int = 0) -> None:
        """They travel with the counts, whenever one of them has changed."""
        catalogue = self.catalogue
        catalogue.refresh()
        gauges = (catalogue.num_in_pool, len(catalogue.by_block), num_pins, num_pinned_blocks)
        if gauges != self._reported_gauges:
            self._reported_gauges = gauges
            names = ("stored_spans", "stored_blocks", "pinned_spans", "pinned_blocks")
            for name, value in zip(names, gauges, strict=True):
                self._counts[name] = value
