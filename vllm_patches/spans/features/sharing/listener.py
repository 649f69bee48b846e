"""The engine's start under VLLM_V1_SPANS_SHARE: decide whether requests can share blocks, and say so."""

from collections.abc import Iterator

from vllm_patches.core.log import logger
from vllm_patches.core.notes import note
from vllm_patches.spans import interfaces
from vllm_patches.spans.engine.interfaces import Request
from vllm_patches.spans.feature import PATCH_NAME
from vllm_patches.spans.features.sharing import SHARE, backend
from vllm_patches.spans.features.sharing.placement import Sharing
from vllm_patches.spans.hooks import support
from vllm_patches.spans.hooks.engine import rehearsal
from vllm_patches.spans.hooks.engine.listener import Listener
from vllm_patches.spans.messages import SharedBlocks
from vllm_patches.spans.planning.plan import Plan


def _problems_in_scheduler(scheduler: interfaces.Scheduler) -> Iterator[str]:
    manager = scheduler.kv_cache_manager
    groups = manager.coordinator.single_type_managers
    if len(groups) > 1 or support.cache_kinds(scheduler) != {"FullAttentionManager"}:
        yield "the model's layers do not all have full attention with one size of KV"
    if manager.block_pool.hash_block_size != scheduler.block_size:
        yield "the prefix cache matches parts of blocks"


class SharingListener(Listener):
    """`placement` is None in an engine that copies after all."""

    placement: Sharing | None = None

    def start(self) -> None:
        if problem := self._find_problem():
            text = f"spans are copied although {SHARE.name} is set, since {problem}"
            logger.warning("span_cache: %s", text)
        else:
            self.placement = self.cache.planner.placement = Sharing(self.cache)
            text = "requests share the blocks of their spans; that agreed with copying in the self-check"
            logger.info("span_cache: %s", text)
        note(PATCH_NAME, self.name, text)

    def planned(self, plan: Plan, request: Request) -> Plan:
        return self.placement.planned(plan, request) if self.placement else plan

    def _find_problem(self) -> str:
        from vllm_patches.spans.features.sharing.worker import prepare

        engine = self.cache.engine
        problems = [*backend.problems_in_config(engine.vllm_config), *_problems_in_scheduler(self.scheduler)]
        if problem := next(filter(None, problems or engine.model_executor.collective_rpc(prepare)), ""):
            return problem
        obstacle = rehearsal.run(engine, self.cache.rehearsal._replace(shared=[SharedBlocks(0, 1, shift=3)]))
        return obstacle.explanation if obstacle else ""
