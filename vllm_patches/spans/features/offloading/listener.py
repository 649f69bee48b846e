"""The start of offloading in an engine, or the log line that says why spans stay in the pool."""

from collections import deque
from collections.abc import Mapping
from typing import Any

from vllm_patches.core.log import logger
from vllm_patches.spans import interfaces
from vllm_patches.spans.engine.events import Change
from vllm_patches.spans.features.connectors.pending_saves import offloading_connectors
from vllm_patches.spans.features.offloading import DISK_LIMIT, all_weights, tier_contents
from vllm_patches.spans.features.offloading.fetching import Offloading
from vllm_patches.spans.features.offloading.fingerprint import Fingerprints, fingerprints, private
from vllm_patches.spans.features.offloading.folder import Folder
from vllm_patches.spans.features.offloading.interfaces import (
    FileTier,
    HybridOffloadingScheduler,
    LockingOffloadingScheduler,
    OffloadingConfig,
    OffloadingConnector,
    OffloadingScheduler,
)
from vllm_patches.spans.features.offloading.tiers import TiersAdapter
from vllm_patches.spans.hooks import compat, support
from vllm_patches.spans.hooks.engine.adapters import block_sizes_of
from vllm_patches.spans.hooks.engine.data_parallel import shares_experts
from vllm_patches.spans.hooks.engine.listener import Listener
from vllm_patches.spans.messages import Step
from vllm_patches.spans.planning.keys import digest_of


class OffloadingListener(Listener):
    """Stored keys name the weights. vLLM's own ways to update those are known, but a trainer may bring its
    own, as a worker's method or followed by a reset. So the fingerprint is taken again after either."""

    offloading: Offloading | None = None
    _needs_fingerprint = False

    def start(self) -> None:
        cache, scheduler, pool = self.cache, self.scheduler, self.cache.admission.pool
        connector: Any = next(offloading_connectors(scheduler.connector), None)
        # What vLLM's threads have to count.
        self._news: deque[str] = deque()
        if connector:
            tier_contents.unlink_shared_memory(getattr(connector.connector_scheduler, "manager", None))
        if problem := _obstacle(scheduler, connector):
            logger.warning("span_cache: spans are kept in the KV cache alone, since %s", problem)
            return
        folders = list(map(self._folder, tier_contents.file_tiers(connector.connector_scheduler.manager)))
        tiers = self._tiers = TiersAdapter(self, connector, pool.drafting.num_hash_lookahead_tokens, folders)
        self._own = self._fingerprints()
        model = self._first_model = self._model_at_start()
        self._first_own = self._own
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
        if (own := self._fingerprints()) != self._own:
            cache.invalidate(Change.WEIGHTS)
            self._own = own
            model = offloading.model = self._later_model()
            logger.info(
                "span_cache: the weights have changed, and the fingerprint is now %s", model.hex()[:16]
            )

    def step_ended(self) -> None:
        while self._news:
            self.count(self._news.popleft())

    def step_built(self, output: interfaces.SchedulerOutput, steps: Mapping[str, Step]) -> None:
        if self.offloading and self.offloading.loads:
            compat.watch_for_the_end_of_loads(output)

    def invalidating(self, change: Change) -> None:
        if self.offloading and change is Change.WEIGHTS:
            self.offloading.give_up_all()
            self._tiers.saves.clear()
            if shares_experts(self.scheduler.vllm_config):
                self.offloading.model = self._later_model()
        elif self.offloading and change is Change.RESET:
            self._needs_fingerprint = True
            self.offloading.give_up_unwanted_loads()

    def _folder(self, tier: Any) -> Folder:
        folder = Folder(tier, DISK_LIMIT.read(), self._news)
        self.wrap(tier, "shutdown", folder.shut_down)
        return folder

    def _fingerprints(self) -> Fingerprints:
        return fingerprints(self.scheduler.vllm_config, self.cache.engine.model_executor)

    def _model_at_start(self) -> bytes:
        partial, whole = self._own
        if shares_experts(self.scheduler.vllm_config):
            ranks = all_weights.of_every_rank(self.cache.engine, whole)
            if ranks is None:
                return private("a data-parallel rank has not named its experts")
            whole = digest_of(ranks)
        if whole == partial or not self._tiers.folders:
            return whole
        return all_weights.name_in(self._tiers.folders[0], partial, whole)

    def _later_model(self) -> bytes:
        if shares_experts(self.scheduler.vllm_config):
            return private("other data-parallel ranks' experts may have changed")
        return self._first_model if self._own == self._first_own else self._own.whole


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
    if tier_contents.has_files_for_workers(side.manager):
        return "files that the workers read themselves cannot be checked; use TieringOffloadingSpec's fs tier"
    needs += [(FileTier, tier) for tier in tier_contents.file_tiers(side.manager)]
    if block_sizes_of(scheduler).recurrent:
        needs.append((HybridOffloadingScheduler, side))
    if compat.holds_tier_lock(side):
        needs.append((LockingOffloadingScheduler, side))
    if missing := interfaces.missing_attributes(*needs):
        return f"this vLLM has no {', '.join(missing)}"
    if not compat.stores_what_is_computed(side.config):
        return 'vLLM is told to offload only what is preempted; leave out "store_trigger"'
    if support.attention_kinds(scheduler) != {"FullAttentionManager"}:
        return "vLLM offloads only the end of a sliding window; pass --disable-hybrid-kv-cache-manager"
    if not block_sizes_of(scheduler).are_equal:
        return "the model's layers have different block sizes; pass --disable-hybrid-kv-cache-manager"
    if len(side.config.kv_group_configs) != len(scheduler.kv_cache_config.kv_cache_groups):
        return "vLLM offloads only some of this model's layers"
    return ""
