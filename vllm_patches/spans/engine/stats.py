"""What the span cache has done, as counted in the engine: for `cached_tokens`, the metrics and the log."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from vllm_patches.core.log import logger
from vllm_patches.spans import settings
from vllm_patches.spans.engine.events import Events
from vllm_patches.spans.engine.request_state import RequestState
from vllm_patches.spans.engine.source import Source, Tier
from vllm_patches.spans.fallbacks import FallbackReason
from vllm_patches.spans.messages import Outcome
from vllm_patches.spans.planning.intervals import Interval, clip, count_tokens, difference, union
from vllm_patches.spans.planning.segments import SplicedSegment, places, without
from vllm_patches.spans.planning.stages import Stage


@dataclass
class _RequestStats:
    """`missed` has the key of each source that the request had to compute, and how much of it was stored.

    `found` is what its prefix hit and cached segments gave it. Its repairs then computed `num_revised` again.
    """

    missed: dict[bytes, int] = field(default_factory=dict)
    counted_spans: set[int] = field(default_factory=set)
    prefix_hit: int = 0
    found: Sequence[Interval] = ()
    num_revised: int = 0
    has_failed_probe: bool = False


class SpanCacheStats:
    """`counts` holds what the front end has not been told yet. A fallback's key is "fallbacks:<reason>"."""

    def __init__(self, listeners: Collection[Events] = ()) -> None:
        self._listeners = listeners
        self.counts: Counter[str] = Counter()
        self.logged_reasons: set[FallbackReason] = set()
        self._requests: defaultdict[str, _RequestStats] = defaultdict(_RequestStats)
        # Of the requests with spans that have yet to give their first token.
        self.outcomes: dict[str, Outcome] = {}
        self._has_logged_failed_probe = False
        self._debug = settings.DEBUG.read()

    def record_fallback(
        self, request_id: str, reason: FallbackReason, cause: BaseException | None = None
    ) -> None:
        self.counts[f"fallbacks:{reason.label}"] += 1
        self.record_reason(request_id, reason.label)
        if self._debug or reason not in self.logged_reasons:
            self.logged_reasons.add(reason)
            detail = f" ({type(cause).__name__}: {cause})" if cause else ""
            later = "" if self._debug else "; later ones are only counted"
            logger.warning(
                "span_cache: request %s runs exactly: %s%s%s. %s",
                request_id,
                reason.label,
                detail,
                later,
                reason.description,
            )

    def record_reason(self, request_id: str, label: str) -> None:
        self.outcomes.setdefault(request_id, Outcome()).reason = label

    def record_admission(self, request_id: str) -> None:
        self.outcomes[request_id] = Outcome(approximate=True, reason=None)

    def _count(self, state: RequestState, kind: str, num_tokens: int) -> None:
        self.counts[f"{kind}_tokens"] += num_tokens
        if outcome := self.outcomes.get(state.request.request_id):
            vars(outcome)[kind] += num_tokens

    def record_start(self, state: RequestState, prefix_hit: int) -> None:
        """The request has been scheduled for the first time, or again after a preemption."""
        own = self._requests[state.request.request_id]
        own.prefix_hit, own.found = prefix_hit, union([(0, prefix_hit)], state.plan.cached)
        # Otherwise the gaps are not known until `record_repair`.
        if not state.plan.probe:
            self._record_plan(state)

    def _record_plan(self, state: RequestState) -> None:
        request, plan, own = state.request, state.plan, self._requests[state.request.request_id]
        if self._debug and plan.is_approximate:
            logger.info("span_cache: request %s: %s", request.request_id, plan.describe(own.prefix_hit))
        if (outcome := self.outcomes.get(request.request_id)) and outcome.approximate and not plan.spliced:
            outcome.approximate = False
            outcome.reason = (
                "failed_probe" if own.has_failed_probe else FallbackReason.ATTENTION_TOO_SPREAD.label
            )
        if request.was_preempted:
            return
        if len(plan.repairs) == 1 and not plan.spliced and plan.is_marked and not own.has_failed_probe:
            self.record_fallback(request.request_id, FallbackReason.ATTENTION_TOO_SPREAD)
        in_gaps = count_tokens(difference(plan.spans, union(own.found, places(plan.spliced))))
        in_holes = count_tokens(plan.holes)
        self._count(state, "recomputed", in_gaps + own.num_revised + in_holes)
        request.count_cached_tokens(count_tokens(own.found) - own.prefix_hit - own.num_revised, in_holes)

    def record_source_work(self, state: RequestState, source: Source, end: int) -> None:
        missed = self._requests[state.request.request_id].missed
        missed.setdefault(source.document.key, source.num_computed_tokens)
        self._count(state, "stored", end - source.num_computed_tokens)

    def record_copy(self, state: RequestState, copied: SplicedSegment, source: Source) -> None:
        own = self._requests[state.request.request_id]
        if copied.span not in own.counted_spans:
            own.counted_spans.add(copied.span)
            document = state.plan.documents[copied.span]
            self.counts["misses" if document.key in own.missed else "hits"] += 1
            if document.key not in own.missed:
                self.counts[f"tier_hits:{source.tier.value}"] += 1
                source.tier = Tier.POOL
            for listener in self._listeners:
                listener.spliced(state.request, document, document.key not in own.missed)
        if not state.plan.probe:
            self._record_reuse(state, copied)

    def record_repair(self, state: RequestState, stage: Stage, recomputed: Sequence[Interval]) -> None:
        """The stage's gaps have been chosen. What the last stage leaves of the copies has been reused."""
        plan, own = state.plan, self._requests[state.request.request_id]
        twice = difference(clip(recomputed, stage.start, stage.end), stage.probe.candidates)
        self.counts["probed_tokens"] += count_tokens(twice)
        own.num_revised += count_tokens(recomputed) - count_tokens(difference(recomputed, own.found))
        if not plan.probe:
            self._record_plan(state)
            for segment in without(plan.spliced, own.found):
                self._record_reuse(state, segment)

    def record_failed_probe(self, state: RequestState) -> None:
        self._requests[state.request.request_id].has_failed_probe = True
        self.counts["failed_probes"] += 1
        if not self._has_logged_failed_probe:
            self._has_logged_failed_probe = True
            logger.warning(
                "span_cache: a probe could not read the model's attention, so its request is computed "
                "exactly; later ones are only counted"
            )

    def _record_reuse(self, state: RequestState, copied: SplicedSegment) -> None:
        if state.request.was_preempted:
            return
        document = state.plan.documents[copied.span]
        stored_before = self._requests[state.request.request_id].missed.get(
            document.key, len(document.tokens)
        )
        reused = max(min(copied.end - copied.start, stored_before - copied.offset), 0)
        self._count(state, "reused", reused)
        state.request.count_cached_tokens(spliced=reused)

    def forget(self, request_id: str) -> None:
        self._requests.pop(request_id, None)
