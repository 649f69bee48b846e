"""The span cache of one engine, which the scheduler's wrappers find on the scheduler."""

import functools
import time
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

from vllm_patches.core.watch import WrapperWatch
from vllm_patches.spans import interfaces, messages
from vllm_patches.spans.engine.admission import Admission
from vllm_patches.spans.engine.events import Change, Events
from vllm_patches.spans.engine.planner import Planner
from vllm_patches.spans.engine.request_state import RequestState
from vllm_patches.spans.engine.stats import SpanCacheStats
from vllm_patches.spans.fallbacks import Fallback, FallbackReason
from vllm_patches.spans.hooks import effect
from vllm_patches.spans.hooks.engine.adapters import RequestAdapter
from vllm_patches.spans.hooks.engine.background import Background
from vllm_patches.spans.hooks.engine.cached_blocks import CachedBlocks
from vllm_patches.spans.planning.plan import Plan
from vllm_patches.spans.planning.rehearsal import Rehearsal
from vllm_patches.spans.planning.staging import Seen
from vllm_patches.spans.prompt import markers
from vllm_patches.spans.prompt.markers import Marked

# Asking the workers waits for the step that they are running, so a busy engine does it only this often.
_SECONDS_BETWEEN_WORKER_CHECKS = 5.0


class SpanCache:
    """`obstacle` is the reason, if there is one, that every request on this engine runs exactly.

    An engine that had one from its start has none of the four attributes below, and no `listeners`.
    """

    admission: Admission
    planner: Planner
    cached_blocks: CachedBlocks
    background: Background

    def __init__(self, scheduler: interfaces.Scheduler, watch: WrapperWatch, engine: Any = None) -> None:
        self.scheduler, self.watch = scheduler, watch
        self.engine: Any = engine and weakref.proxy(engine)
        # The features that have started, by name.
        self.features: dict[str, Any] = {}
        self.listeners: Collection[Events] = self.features.values()
        self.stats = SpanCacheStats(self.listeners)
        self.states: dict[str, RequestState] = {}
        self.obstacle: FallbackReason | None = None
        # What the self-check has found that this engine's requests can do.
        self.rehearsal = Rehearsal(probes=False, has_extra_rows=False)
        self.lost_wrapper = ""
        self.lost_in_workers: Callable[[], str] = str
        self._workers_checked_at = 0.0

    @property
    def has_planner(self) -> bool:
        return hasattr(self, "planner")

    def step_aside(self, obstacle: FallbackReason) -> None:
        """The caller has warned, so requests are only counted."""
        self.obstacle, self.stats.counts["active"] = obstacle, 0
        self.stats.logged_reasons.add(obstacle)
        for listener in self.listeners:
            listener.stepped_aside(obstacle)

    def invalidate(self, change: Change, reset: Callable[[], bool] = lambda: True) -> bool:
        """The one way in which earlier KV goes out of use. `reset` is vLLM's own part, which may refuse."""
        if change is Change.WEIGHTS:
            # Requests that are under way lease their sources again, and so compute them again.
            self.planner.release_sources()
        for listener in self.listeners:
            listener.invalidating(change)
        if not reset():
            return False
        if change is Change.WEIGHTS:
            self.planner.sources.retire_all()
            self.cached_blocks.drop_ours()
        if change is not Change.ADAPTER:
            # The weights decide what a probe chooses.
            self.planner.probes.forget_choices()
            self.admission.stager.forget()
        for listener in self.listeners:
            listener.invalidated(change)
        return True

    def check_wrappers(self) -> None:
        if problem := self.watch.check():
            self._lose(problem)

    def add_request(self, request: interfaces.Request) -> None:
        messages.take_header(request, messages.UNREAD_SPANS)
        for listener in self.listeners:
            listener.arrived(request)
        if request.request_id in self.scheduler.requests:
            return
        admit = functools.partial(self._admit_quietly, request)
        if not self.obstacle and any(listener.find_spans(request, admit) for listener in self.listeners):
            return
        if not has_markers(request):
            return
        self._look_for_obstacle()
        adapter = RequestAdapter(request, self.scheduler)
        try:
            if self.obstacle:
                if markers_ask_for_spans(adapter):
                    raise Fallback(self.obstacle)
            elif plan := self.admission.admit(adapter):
                self._add_plan(adapter, plan)
        except Fallback as fallback:
            self.stats.record_fallback(request.request_id, fallback.reason, fallback.__cause__)

    def _admit_quietly(self, request: interfaces.Request, spans: Sequence[Marked], seen: Seen) -> bool:
        """The request has not asked for these spans, so if it runs exactly, that is neither counted nor
        logged."""
        adapter = RequestAdapter(request, self.scheduler)
        try:
            if not self._look_for_obstacle() and (plan := self.admission.admit(adapter, spans, seen)):
                self._add_plan(adapter, plan)
                return True
        except Fallback as fallback:
            self.stats.record_reason(request.request_id, fallback.reason.label)
        return False

    def _add_plan(self, request: RequestAdapter, plan: Plan) -> None:
        state = self.planner.add(request, plan)
        self.stats.record_admission(request.request_id)
        for listener in self.listeners:
            listener.admitted(state)

    def _look_for_obstacle(self) -> FallbackReason | None:
        """Before a request is spliced."""
        self.check_wrappers()
        self._check_workers()
        return self.obstacle

    def _check_workers(self) -> None:
        now = time.monotonic()
        is_due = now - self._workers_checked_at > _SECONDS_BETWEEN_WORKER_CHECKS
        if not self.obstacle and (is_due or not self.scheduler.requests):
            self._workers_checked_at = now
            if problem := self.lost_in_workers():
                self._lose(problem)

    def _lose(self, problem: str) -> None:
        if self.lost_wrapper:
            return
        self.lost_wrapper = problem
        effect.report_none(problem)
        self.step_aside(FallbackReason.WRAPPER_LOST)
        # If it is our `add_request` that was lost, requests may have come in unseen.
        for request in self.scheduler.requests.values():
            if messages.take_header(request, messages.UNREAD_SPANS):
                self.stats.record_fallback(request.request_id, FallbackReason.WRAPPER_LOST)


def span_cache_of(owner: object) -> SpanCache | None:
    """Of a scheduler, its KV cache manager, or its engine's executor."""
    return getattr(owner, "span_cache", None)


def state_of(owner: object, request: interfaces.Request) -> RequestState | None:
    cache = getattr(owner, "span_cache", None)
    return cache.states.get(request.request_id) if cache else None


def has_markers(request: interfaces.Request) -> bool:
    keys = request.sampling_params and request.sampling_params.extra_args
    return bool(keys and not markers.KEYS.isdisjoint(keys))


def markers_ask_for_spans(request: RequestAdapter) -> bool:
    try:
        found = markers.read(request.extra_args, request.num_prompt_tokens)
    except (TypeError, ValueError):
        return True
    return bool(found.spans or found.fallback)
