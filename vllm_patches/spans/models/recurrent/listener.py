"""The chain in the engine's process."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

from vllm_patches.core.patch import Unsupported
from vllm_patches.spans import interfaces
from vllm_patches.spans.engine.interfaces import Request
from vllm_patches.spans.engine.planner import Planner
from vllm_patches.spans.fallbacks import Fallback, FallbackReason
from vllm_patches.spans.hooks.engine import rehearsal
from vllm_patches.spans.hooks.engine.adapters import LimitsAdapter
from vllm_patches.spans.hooks.engine.listener import Listener
from vllm_patches.spans.interfaces import Original
from vllm_patches.spans.messages import Step
from vllm_patches.spans.models.recurrent import FORCED, RECURRENT, recall, support
from vllm_patches.spans.models.recurrent.interfaces import CopyingOutput
from vllm_patches.spans.models.recurrent.placement import MOST_STATES, Chaining
from vllm_patches.spans.models.recurrent.sources import BorrowingSources
from vllm_patches.spans.models.recurrent.states import States
from vllm_patches.spans.planning import costs
from vllm_patches.spans.planning.plan import Plan
from vllm_patches.spans.planning.progress import Progress
from vllm_patches.spans.planning.stages import Stage

# A recurrent layer would come to a repaired token straight from the run before. So each run starts this much
# earlier, which also brings back what the layer knew there, such as whom a sentence is about.
LEAD_IN = 48
# So many runs are usually chosen, each with its lead-in.
_USUAL_RUNS = 6


class RecurrentListener(Listener):
    _verdict = "recurrent layers are chained without the recall check"

    def start(self) -> None:
        cache, scheduler, admission = self.cache, self.scheduler, self.cache.admission
        if problem := support.problem_in(scheduler):
            raise Unsupported(problem)
        pool = admission.pool
        states = self._states = States(scheduler.kv_cache_manager.block_pool, pool)
        limits, sources = LimitsAdapter(scheduler), BorrowingSources(pool, states)
        cache.planner = Planner(
            cache.states, pool, limits, cache.stats, cache.planner.max_context_tokens, sources
        )
        cache.planner.placement = Chaining(pool, states)
        # A source cannot go on from the anchor's blocks, which have no state.
        admission.stager.num_unshared_anchor_tokens = len(admission.anchor)
        admission.stager.can_revise = False
        admission.num_other_blocks = (MOST_STATES + 1) * len(states.groups)
        self.wrap(scheduler, "_mamba_block_aligned_split", self._split)
        self.wrap(scheduler.kv_cache_manager, "take_boundary_state_offloads", self._exact_states_only)
        if cache.engine:
            self._prove()

    def announcement(self) -> str:
        return self._verdict

    def reason_to_run_exactly(self, request: Request) -> FallbackReason | None:
        return FallbackReason.MULTIMODAL if request.media else None

    def planned(self, plan: Plan, request: Request) -> Plan:
        stages = list(map(_for_the_chain, plan.stages))
        exact = plan.num_exact_blocks * self.cache.admission.pool.block_size
        stops = sorted({exact, *(stage.start for stage in stages), plan.num_prompt_tokens} - {0})
        return replace(plan, stages=stages, stage=next(iter(stages), None), stops=stops)

    def step_built(self, output: interfaces.SchedulerOutput, steps: Mapping[str, Step]) -> None:
        from vllm.v1.core.kv_cache_utils import KVCacheBlockCopy

        if copies := self._states.copies:
            copying = cast(CopyingOutput, output)
            own = (KVCacheBlockCopy(*pair) for pair in copies)
            copying.kv_cache_block_copies = [*(copying.kv_cache_block_copies or ()), *own]
            copies.clear()

    def _prove(self) -> None:
        from vllm_patches.spans.models.recurrent.self_check import check

        cache = self.cache
        arguments = (cache.admission.pool.block_sizes,)
        if obstacle := rehearsal.obstacle_in(
            cache.engine.model_executor.collective_rpc(check, args=arguments)
        ):
            raise Unsupported(obstacle.explanation)
        if RECURRENT.read() != FORCED:
            result = recall.check(cache, cache.admission.policy)
            if not result.has_passed:
                raise Unsupported(f"{result}. To measure it all the same, set {RECURRENT.name}={FORCED}")
            self._verdict = str(result)

    def _split(
        self,
        original: Original,
        request: interfaces.Request,
        num_new_tokens: int,
        num_new_local_computed_tokens: int = 0,
        *args: Any,
        **kwargs: Any,
    ) -> int:
        """vLLM ends a step where it wants to store a state. Our steps have stops of their own."""
        if state := self.cache.states.get(request.request_id):
            position = request.num_computed_tokens + num_new_local_computed_tokens
            if Progress(state.phase, position, request.num_tokens).needs_proposal(state.plan):
                return num_new_tokens
        return original(request, num_new_tokens, num_new_local_computed_tokens, *args, **kwargs)

    def _exact_states_only(self, original: Original) -> dict[str, object]:
        """These are offered to a KV connector, which may store them under the prompt's tokens."""
        return {key: states for key, states in original().items() if key not in self.cache.states}


def _for_the_chain(stage: Stage) -> Stage:
    """The repair computes all ordinary text again, or the recurrent layers would not see it."""
    probe = stage.probe._replace(texts=(), lead_in=LEAD_IN)
    stage = stage._replace(probe=probe, kept=())
    lead_ins = probe.effort * _USUAL_RUNS * LEAD_IN
    if costs.tokens_saved(stage) <= lead_ins or probe.usual_tokens + lead_ins > probe.most_tokens:
        raise Fallback(FallbackReason.SPANS_TOO_SHORT)
    return stage
