"""The span cache of one engine, which the scheduler's wrappers find on the scheduler."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm_patches.core.watch import WrapperWatch
from vllm_patches.spans.fallbacks import FallbackReason
from vllm_patches.spans.planning.plan import Plan
from vllm_patches.spans.prompt import markers
from vllm_patches.spans.scheduler.admission import Admission, Fallback
from vllm_patches.spans.scheduler.inventory import Inventory
from vllm_patches.spans.scheduler.planner import Planner
from vllm_patches.spans.scheduler.request_state import RequestState
from vllm_patches.spans.scheduler.stats import SpanCacheStats
from vllm_patches.spans.vllm_hooks import discovery, effect, headers, interfaces
from vllm_patches.spans.vllm_hooks.adapters import RequestAdapter, lora_of

if TYPE_CHECKING:
    from vllm_patches.spans.discovery.index import Index
    from vllm_patches.spans.vllm_hooks.audit import Auditor
    from vllm_patches.spans.vllm_hooks.library import Librarian
    from vllm_patches.spans.vllm_hooks.weight_updates import WeightWatch

# Asking the workers waits for the step that they are running, so a busy engine does it only this often.
_SECONDS_BETWEEN_WORKER_CHECKS = 5.0


class SpanCache:
    """`obstacle` is the reason, if there is one, that every request on this engine runs exactly.

    An engine that had one from its start has neither `admission` nor `planner`.
    """

    admission: Admission
    planner: Planner

    def __init__(self, scheduler: interfaces.Scheduler, watch: WrapperWatch) -> None:
        self.scheduler, self.watch = scheduler, watch
        self.stats = SpanCacheStats()
        self.states: dict[str, RequestState] = {}
        self.obstacle: FallbackReason | None = None
        self.auditor: Auditor | None = None
        self.inventory: Inventory | None = None
        self.librarian: Librarian | None = None
        self.index: Index | None = None
        self.weights: WeightWatch | None = None
        self.has_connector = False
        # Requests with spliced KV that were preempted since the connector was last shown a step.
        self.preempted_ids: set[str] = set()
        self.lost_wrapper = ""
        self.lost_in_workers: Callable[[], str] = str
        self._workers_checked_at = 0.0

    def step_aside(self, obstacle: FallbackReason) -> None:
        """The caller has warned, so requests are only counted."""
        self.obstacle = obstacle
        self.stats.logged_reasons.add(obstacle)

    def check_wrappers(self) -> None:
        if problem := self.watch.check():
            self._lose(problem)

    def add_request(self, request: interfaces.Request) -> None:
        headers.take(request, headers.UNREAD_SPANS)
        if (lora := request.lora_request) and not self.obstacle:
            self.admission.adapters.seen(lora.lora_int_id, lora.lora_path, lora.load_inplace)
            if lora.load_inplace:
                self.admission.lora_versions.reloaded(lora.lora_int_id)
            # Requests without spans count too, since they leave blocks in the prefix cache.
            self.admission.lora_versions.version(lora_of(request))
        if request.request_id in self.scheduler.requests:
            return
        if self.index and not self.obstacle and discovery.add_request(self, self.index, request):
            return
        if not has_markers(request):
            return
        self.look_for_obstacle()
        adapter = RequestAdapter(request, self.scheduler)
        try:
            if self.obstacle:
                if markers_ask_for_spans(adapter):
                    raise Fallback(self.obstacle)
            elif plan := self.admission.admit(adapter):
                self.add_plan(request, adapter, plan)
        except Fallback as fallback:
            self.stats.record_fallback(request.request_id, fallback.reason, fallback.__cause__)

    def add_plan(self, request: interfaces.Request, adapter: RequestAdapter, plan: Plan) -> None:
        state = self.planner.add(adapter, plan)
        if self.inventory:
            state.num_stored_tokens = self.inventory.count_stored_tokens(state.plan)
        if self.auditor:
            self.auditor.choose(request)

    def look_for_obstacle(self) -> FallbackReason | None:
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
            if headers.take(request, headers.UNREAD_SPANS):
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
