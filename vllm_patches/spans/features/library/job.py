"""Preloading as a background job."""

from vllm_patches.spans import interfaces
from vllm_patches.spans.features.library.preloader import BUSY_CHUNK, IDLE_CHUNK
from vllm_patches.spans.features.library.service import Library
from vllm_patches.spans.hooks.engine.adapters import is_running
from vllm_patches.spans.hooks.engine.background import Job, Slack, Work
from vllm_patches.spans.hooks.engine.cache import SpanCache
from vllm_patches.spans.hooks.outputs import new_request
from vllm_patches.spans.messages import Step


class Preloading(Job):
    wakes_other_ranks = True

    def __init__(self, library: Library, cache: SpanCache) -> None:
        self._library, self._preloader, self._cache, self._scheduler = (
            library,
            library.preloader,
            cache,
            cache.scheduler,
        )
        self._is_in_step = False

    @property
    def needs_a_step(self) -> bool:
        return self._library.needs_a_step

    @property
    def is_overdue(self) -> bool:
        return self._preloader.is_overdue

    def take_blocks(self, num_running: int, num_waiting: int) -> None:
        self._library.restore_pins(self._scheduler.requests, bool(self._scheduler.requests))
        self._is_in_step = bool(self._preloader)
        if self._is_in_step:
            self._preloader.begin_step(num_running, num_waiting)

    def work(self, row_id: str, slack: Slack) -> Work | None:
        if not self._is_in_step:
            return None
        num_rows = slack.num_rows
        if self._cache.planner.max_context_tokens is not None:
            # With this attention backend, each row copies its context.
            num_rows = 0 if getattr(slack.output, "span_steps", None) else min(num_rows, 1)
        num_tokens = min(slack.num_tokens, BUSY_CHUNK if self._scheduler.requests else IDLE_CHUNK)
        rows = self._preloader.take_rows(num_tokens, num_rows)
        self._preloader.end_step(has_computed=bool(rows))
        if not rows:
            return None
        step = self._cache.admission.pool.block_sizes.with_lanes_joined(Step((), rows, [], is_last=False))
        # The workers make a request of each row, from this one. Its one token is never computed.
        return Work(new_request(row_id, [0]), sum(row.end - row.start for row in rows), step)

    def holds_up(self, request: interfaces.Request) -> bool:
        return (
            self._preloader.holds_up_waiting_requests
            and bool(self._scheduler.running)
            and not is_running(request)
        )

    def make_room(self, request: interfaces.Request) -> bool:
        """Preloads make room for any request. Pins do only for one that does not fit although it is alone."""
        if self._preloader.started:
            if self.is_overdue and not is_running(request):
                return False
            self._preloader.give_up_blocks()
            return True
        is_alone = all(one is request for one in self._scheduler.running)
        # Blocks that wait for a step to end will soon be free, and may be enough.
        return (
            is_alone and not self._scheduler.deferred_frees and self._library.lend_a_pin(request.request_id)
        )
