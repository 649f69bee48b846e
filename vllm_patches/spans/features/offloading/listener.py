"""The start of offloading in an engine, or the log line that says why spans stay in the pool."""

from collections.abc import Mapping
from typing import Any

from vllm_patches.core.log import logger
from vllm_patches.spans import interfaces
from vllm_patches.spans.engine.events import Change
from vllm_patches.spans.features.connectors.pending_saves import offloading_connectors
from vllm_patches.spans.features.offloading.fetching import Offloading
from vllm_patches.spans.features.offloading.fingerprint import fingerprint
from vllm_patches.spans.features.offloading.interfaces import (
    LockingOffloadingScheduler,
    OffloadingConfig,
    OffloadingConnector,
    OffloadingScheduler,
)
from vllm_patches.spans.features.offloading.tiers import TiersAdapter
from vllm_patches.spans.hooks import compat, support
from vllm_patches.spans.hooks.engine.adapters import block_sizes_of
from vllm_patches.spans.hooks.engine.listener import Listener
from vllm_patches.spans.messages import Step


class OffloadingListener(Listener):
    """Stored keys name the weights. vLLM's own ways to update those are known, but a trainer may bring its
    own, as a worker's method or followed by a reset. So the fingerprint is taken again after either."""

    offloading: Offloading | None = None
    _needs_fingerprint = False

    def start(self) -> None:
        cache, scheduler, pool = self.cache, self.scheduler, self.cache.admission.pool
        connector = next(offloading_connectors(scheduler.connector), None)
        if problem := _obstacle(scheduler, connector):
            logger.warning("span_cache: spans are kept in the KV cache alone, since %s", problem)
            return
        tiers = self._tiers = TiersAdapter(self, connector, pool.drafting.num_hash_lookahead_tokens)
        model = self._fingerprint()
        self.offloading = Offloading(tiers, pool, cache.planner.sources, cache.states, model)
        cache.planner.sources.backing, tiers.on_step_end = self.offloading, self.offloading.end_step
        names = " and ".join(tier.value for tier in tiers.configured)
        logger.info(
            "span_cache: spans are offloaded to %s, under the fingerprint %s", names, model.hex()[:16]
        )

    def workers_were_called(self) -> None:
        self._needs_fingerprint = True

    def step_began(self) -> None:
        """Not sooner, and only for a step with work: while an engine is paused, its weights may be gone."""
        cache, offloading = self.cache, self.offloading
        if not (self._needs_fingerprint and offloading):
            return
        if not ((cache.states or cache.background.jobs) and self.scheduler.has_unfinished_requests()):
            return
        self._needs_fingerprint = False
        if (model := self._fingerprint()) != offloading.model:
            cache.invalidate(Change.WEIGHTS)
            offloading.model = model
            logger.info(
                "span_cache: the weights have changed, and the fingerprint is now %s", model.hex()[:16]
            )

    def step_built(self, output: interfaces.SchedulerOutput, steps: Mapping[str, Step]) -> None:
        if self.offloading and self.offloading.loads:
            compat.watch_for_the_end_of_loads(output)

    def invalidating(self, change: Change) -> None:
        if self.offloading and change is Change.WEIGHTS:
            self.offloading.give_up_all()
            self._tiers.saves.clear()
        elif self.offloading and change is Change.RESET:
            self._needs_fingerprint = True
            self.offloading.give_up_unwanted_loads()

    def _fingerprint(self) -> bytes:
        return fingerprint(self.scheduler.vllm_config, self.cache.engine.model_executor)


def _obstacle(scheduler: interfaces.Scheduler, connector: Any) -> str:
    if connector is None:
        return (
            f"{type(scheduler.connector).__name__} cannot be given them; only vLLM's OffloadingConnector "
            "can, which --kv-offloading-size turns on"
        )
    side = connector.connector_scheduler
    if missing := interfaces.missing_attributes((OffloadingScheduler, side)):
        return f"this vLLM has no {', '.join(missing)}"
    needs: list[tuple[type, object]] = [(OffloadingConnector, connector), (OffloadingConfig, side.config)]
    if compat.holds_tier_lock(side):
        needs.append((LockingOffloadingScheduler, side))
    if missing := interfaces.missing_attributes(*needs):
        return f"this vLLM has no {', '.join(missing)}"
    if not compat.stores_what_is_computed(side.config):
        return 'vLLM is told to offload only what is preempted; leave out "store_trigger"'
    if support.cache_kinds(scheduler) != {"FullAttentionManager"}:
        return "vLLM offloads only the end of a sliding window; pass --disable-hybrid-kv-cache-manager"
    if not block_sizes_of(scheduler).are_equal:
        return "the model's layers have different block sizes; pass --disable-hybrid-kv-cache-manager"
    if len(side.config.kv_group_configs) != len(scheduler.kv_cache_config.kv_cache_groups):
        return "vLLM offloads only some of this model's layers"
    return ""
