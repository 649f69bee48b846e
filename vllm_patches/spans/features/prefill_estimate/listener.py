"""Corrects vLLM's estimate of the tokens that a waiting request has yet to compute."""

from vllm_patches.spans import interfaces
from vllm_patches.spans.engine.request_state import RequestState
from vllm_patches.spans.hooks import compat
from vllm_patches.spans.hooks.engine.listener import Listener
from vllm_patches.spans.interfaces import Original


class PrefillEstimate(Listener):
    def start(self) -> None:
        # By request: how many tokens it could splice from the pool when it arrived, less a probe's repair.
        self._num_stored_tokens: dict[str, int] = {}
        if estimator := compat.prefill_estimator(self.scheduler):
            self.wrap(estimator, "num_prefill_tokens", self._estimate)

    def admitted(self, state: RequestState) -> None:
        plan, find = state.plan, self.cache.cached_blocks.find
        # A document's last block is the first to be evicted.
        stored = {span for span, document in plan.documents.items() if find(document.hashes[-1:])}
        count = sum(one.end - one.start for one in plan.spliced if one.span in stored)
        self._num_stored_tokens[state.request.request_id] = max(
            count - (plan.probe.usual_tokens if plan.probe else 0), 0
        )

    def finished(self, state: RequestState) -> None:
        self._num_stored_tokens.pop(state.request.request_id, None)

    def _estimate(self, original: Original, request: interfaces.Request) -> int:
        """vLLM's own estimate is the lower where its prefix hit reaches into the spans."""
        return min(original(request), request.num_tokens - self._num_stored_tokens.get(request.request_id, 0))
