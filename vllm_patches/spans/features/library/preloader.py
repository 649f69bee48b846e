"""Computes documents that no request has asked for yet. What it has computed stays cached when it has to
give its blocks back, so little is done twice."""

import math
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass

from vllm_patches.spans.engine.planner import Planner
from vllm_patches.spans.engine.pool import Pool
from vllm_patches.spans.engine.source import Source
from vllm_patches.spans.engine.step_builder import source_row
from vllm_patches.spans.features.library.catalogue import Entry
from vllm_patches.spans.messages import Row

# The most tokens that preloads add to a step while the engine has requests, and while it has none.
BUSY_CHUNK, IDLE_CHUNK = 128, 1024
# Beside running requests, a preload starts only if this share of the pool stays free.
_FREE_SHARE = 0.1
# After this many steps without room, tokens or a row, a preload takes its turn ahead of waiting requests.
MAX_STALLED_STEPS = 64


@dataclass(eq=False)
class Preload:
    """`call_id` is that of the call that waits for it. It is empty for a pin that is being restored."""

    entry: Entry
    call_id: str = ""


class Preloader:
    """`on_preloaded` is called for each preload that ends, while its source is still leased."""

    def __init__(
        self, pool: Pool, planner: Planner, counts: Counter[str], on_preloaded: Callable[[Preload], None]
    ) -> None:
        self._pool, self._sources = pool, planner.sources
        self._counts, self._on_preloaded = counts, on_preloaded
        self.waiting: deque[Preload] = deque()
        self.started: dict[Preload, Source] = {}
        self._num_stalled_steps = 0
        self._is_stalled = False

    def __bool__(self) -> bool:
        return bool(self.waiting or self.started)

    @property
    def is_overdue(self) -> bool:
        """If so, it keeps its blocks from waiting requests until the next document is stored."""
        return self._num_stalled_steps > MAX_STALLED_STEPS

    @property
    def holds_up_waiting_requests(self) -> bool:
        return self.is_overdue and self._is_stalled

    def begin_step(self, num_running: int, num_waiting: int) -> None:
        self._start_preloads(num_running, num_waiting)
        self._sources.backing.look_up(self.started.values())
        self._sources.backing.allocated(self.started.values())

    def _start_preloads(self, num_running: int, num_waiting: int) -> None:
        pool = self._pool
        margin = math.ceil(_FREE_SHARE * pool.num_usable_blocks) if num_running else 0
        num_tokens = BUSY_CHUNK if num_running or num_waiting else IDLE_CHUNK
        num_tokens -= sum(map(_num_missing_tokens, self.started.values()))
        while self.waiting and num_tokens > 0:
            entry = self.waiting[0].entry
            if num_waiting and not self.is_overdue and not entry.block_ids:
                return
            source = self._sources.lease(entry.document)
            num_blocks = sum(one.num_missing_blocks for one in source.with_anchor())
            if num_blocks and num_blocks + margin > pool.num_free_blocks:
                self._sources.release(source)
                return
            for one in source.with_anchor():
                self._sources.allocate(one)
            self.started[self.waiting.popleft()] = source
            num_tokens -= _num_missing_tokens(source)

    def take_rows(self, num_tokens: int, num_rows: int) -> list[Row]:
        """Also moves the sources on, as if the step had run."""
        rows: list[Row] = []
        missing = [source for source in self.started.values() if not source.is_being_fetched]
        # An anchor comes before its documents, and takes all the tokens that are left unless it is completed.
        for source in [one for started in missing for one in started.with_anchor()]:
            num_tokens_for_row = num_tokens - self._pool.drafting.num_tokens_per_row
            count = min(_num_missing_tokens(source), num_tokens_for_row)
            if count > 0 and len(rows) < num_rows:
                end = source.num_computed_tokens + count
                rows.append(source_row(source, end))
                self._sources.advance(source, end)
                self._counts["stored_tokens"] += count
                num_tokens = num_tokens_for_row - count
        return rows

    def end_step(self, has_computed: bool) -> None:
        ended = [preload for preload, source in self.started.items() if source.ready]
        for preload in ended:
            self._on_preloaded(preload)
            self._sources.release(self.started.pop(preload))
        self._is_stalled = not (
            ended or has_computed or any(one.is_being_fetched for one in self.started.values())
        )
        self._num_stalled_steps = 0 if ended else self._num_stalled_steps + self._is_stalled

    def give_up_blocks(self) -> None:
        while self.started:
            preload, source = self.started.popitem()
            self._sources.release(source)
            self.waiting.appendleft(preload)

    def cancel(self, is_cancelled: Callable[[Preload], bool]) -> list[Preload]:
        if any(map(is_cancelled, self.started)):
            self.give_up_blocks()
        cancelled = list(filter(is_cancelled, self.waiting))
        self.waiting = deque(preload for preload in self.waiting if not is_cancelled(preload))
        if not self:
            self._num_stalled_steps = 0
        return cancelled


def _num_missing_tokens(source: Source) -> int:
    return len(source.document.tokens) - source.num_computed_tokens
