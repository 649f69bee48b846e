"""Saving and loading sources through vLLM's OffloadingConnector, which keys KV on block hashes alone.

The connector deals in requests. So each save and each search is a *carrier*: a request that only the
connector knows, whose block hashes are a span's stored keys. It has no text, and is in no queue or step.
"""

import copy
import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cachetools import TTLCache

from vllm_patches.spans import interfaces
from vllm_patches.spans.engine.backing import Removal
from vllm_patches.spans.engine.pool import BlockTables
from vllm_patches.spans.engine.source import Tier, block_ids
from vllm_patches.spans.features.offloading import stateless, tier_contents
from vllm_patches.spans.features.offloading.folder import Folder
from vllm_patches.spans.hooks import compat
from vllm_patches.spans.hooks.engine.adapters import block_sizes_of
from vllm_patches.spans.hooks.engine.listener import Listener
from vllm_patches.spans.hooks.outputs import unqueued_request
from vllm_patches.spans.interfaces import Original
from vllm_patches.spans.messages import Blocks
from vllm_patches.spans.settings import TRANSIENT_SALT

_ID_PREFIX = "\0span-carrier-"
# By the values of vLLM's `CacheHitSource`, the nearest first.
_TIERS = {"host": Tier.RAM, "disk": Tier.DISK}
_IDLE_PAUSE_SECONDS = 0.001
# A use of a span writes its files again if they have gone. So many of its uses in this time look for them.
_MOST_CHECKS, _CHECK_SECONDS = 4, 10


class TiersAdapter:
    """`on_step_end` is called as each step is settled, before the connector hears of it."""

    def __init__(
        self, listener: Listener, connector: Any, num_lookahead_tokens: int, folders: Sequence[Folder]
    ) -> None:
        scheduler = listener.scheduler
        self._scheduler, self.connector, self._side = scheduler, connector, connector.connector_scheduler
        self.block_size, self.blocks_per_chunk = scheduler.block_size, self._side.config.blocks_per_chunk
        self._num_lookahead_tokens = num_lookahead_tokens
        self.block_sizes = block_sizes_of(scheduler)
        self.groups = [lane.group for lane in self.block_sizes.lanes]
        self.configured = tier_contents.configured(self._side.manager)
        self.on_step_end: Callable[[], None] = lambda: None
        self._numbers = itertools.count()
        # By a span's last key: its keys, and its hashes in the pool.
        self.saves: dict[bytes, tuple[Sequence[bytes], Sequence[bytes]]] = {}
        self.loads: dict[str, _Query] = {}
        self.has_unanswered_query = False
        self._finished_ids: set[str] = set()
        self._jobs_to_wait_for: set[int] = set()
        self.folders, self._checks_files = folders, False
        self._num_checks: TTLCache[bytes, list[int]] = TTLCache(1 << 16, _CHECK_SECONDS)
        for tier in tier_contents.file_tiers(self._side.manager):
            listener.wrap(tier, "on_new_request", self._policy_of_file_tier)
        if self.blocks_per_chunk > 1:
            listener.wrap(self._side, "_remove_pending_job", _remove_pending_job)
        listener.wrap(connector, "on_new_request", _on_new_request)
        # Within a MultiConnector, the other connectors never hear of a carrier.
        listener.wrap(connector, "build_connector_meta", self._build_connector_meta)
        listener.wrap(connector, "has_pending_push_work", self._has_pending_push_work)
        listener.wrap(scheduler.connector, "update_connector_output", self._update_connector_output)

    def query(self, keys: Sequence[bytes]) -> "_Query":
        return _Query(self, self._new_carrier(keys), len(keys))

    def save(self, keys: Sequence[bytes], pool_hashes: Sequence[bytes]) -> None:
        self.saves[keys[-1]] = (keys, pool_hashes)
        for folder in self.folders:
            folder.used(self.file_keys(keys))

    def holding(self, keys: Sequence[bytes]) -> list[Tier]:
        return tier_contents.holding(self._side.manager, self.file_keys(keys))

    def remove(self, keys: Sequence[bytes], num_kept_blocks: int) -> Removal:
        self.saves.pop(keys[-1], None)
        first = num_kept_blocks - num_kept_blocks % self.blocks_per_chunk
        return tier_contents.remove(self._side.manager, self.file_keys(keys[first:]))

    def finish(self, carrier: Any, job_ids: Sequence[int] = ()) -> None:
        """The workers wait for `job_ids` before the next step writes to any block."""
        from vllm.v1.request import RequestStatus

        carrier.status = RequestStatus.FINISHED_ABORTED
        self.connector.request_finished(carrier, [])
        self._finished_ids.add(carrier.request_id)
        self._jobs_to_wait_for.update(job_ids)

    def _padded(self, keys: Sequence[bytes]) -> list[bytes]:
        """The connector stores whole chunks of blocks, each under its last key."""
        return [*keys, *list(keys[-1:]) * (-len(keys) % self.blocks_per_chunk)]

    def file_keys(self, keys: Sequence[bytes]) -> list[bytes]:
        from vllm.v1.kv_offload.base import make_offload_key

        chunks = self._padded(keys)[self.blocks_per_chunk - 1 :: self.blocks_per_chunk]
        return [make_offload_key(key, group) for key in chunks for group in self.groups]

    def by_group(self, tables: BlockTables) -> tuple[list[interfaces.Block], ...]:
        """With null blocks for recurrent layers, which the connector neither saves nor loads."""
        blocks = self._scheduler.kv_cache_manager.block_pool.blocks
        return tuple([blocks[one] for one in table] for table in self.block_sizes.join(block_ids(tables)))

    def _new_carrier(self, keys: Sequence[bytes]) -> interfaces.Request:
        hashes = self._padded(keys)
        tokens = [0] * (len(hashes) * self.block_size + self._num_lookahead_tokens)
        carrier = unqueued_request(f"{_ID_PREFIX}{next(self._numbers)}", tokens)
        carrier.block_hashes = hashes
        # Later releases hold the tiers' lock through a step, and want it free for a new request. It guards
        # the time from a match to its load, and no request is between the two when we are called.
        if compat.holds_tier_lock(self._side):
            self._side._release_step()
        self.connector.on_new_request(carrier)
        return carrier

    def _build_connector_meta(self, original: Original, output: interfaces.SchedulerOutput) -> Any:
        from vllm.v1.core.sched.output import NewRequestData

        self.on_step_end()
        self._pause_if_only_waiting(output)
        if not (self.saves or self.loads or self._finished_ids):
            return original(output)
        carriers = list(self._carriers_of_saves())
        view = copy.copy(output)
        view.finished_req_ids, self._finished_ids = output.finished_req_ids | self._finished_ids, set()
        view.scheduled_new_reqs = [
            *output.scheduled_new_reqs,
            *(NewRequestData.from_request(carrier, tables, []) for carrier, tables in carriers),
        ]
        view.num_scheduled_tokens = output.num_scheduled_tokens | {
            carrier.request_id: carrier.num_tokens for carrier, _ in carriers
        }
        meta = original(view)
        # As for a finished request, vLLM completes the save before any of its blocks is written again.
        for carrier, _ in carriers:
            self.finish(carrier)
        for job_id, job in meta.load_jobs.items():
            if query := self.loads.get(job.req_id):
                query.job_ids.append(job_id)
        meta.jobs_to_flush = {*(meta.jobs_to_flush or ()), *self._jobs_to_wait_for}
        self._jobs_to_wait_for = set()
        return meta

    def _pause_if_only_waiting(self, output: interfaces.SchedulerOutput) -> None:
        """An in-process engine steps without a break, which starves the tiers' threads of the GIL."""
        if self.has_unanswered_query and not output.num_scheduled_tokens:
            time.sleep(_IDLE_PAUSE_SECONDS)
        self.has_unanswered_query = False

    def _carriers_of_saves(self) -> Iterator[tuple[interfaces.Request, Blocks]]:
        saves, self.saves = self.saves, {}
        pool = self._scheduler.kv_cache_manager.block_pool
        for keys, pool_hashes in saves.values():
            found = [blocks for one in pool_hashes if (blocks := pool.get_cached_block(one, self.groups))]
            if len(found) < len(keys):
                continue
            # The last chunk is filled up with the span's own last block, which is never loaded from there.
            found += found[-1:] * (-len(keys) % self.blocks_per_chunk)
            num_checks = self._num_checks.setdefault(keys[-1], [0])
            num_checks[0] += 1
            self._checks_files = num_checks[0] <= _MOST_CHECKS
            carrier, self._checks_files = self._new_carrier(keys), False
            yield carrier, self.block_sizes.join(block_ids(list(map(list, zip(*found, strict=True)))))

    def _policy_of_file_tier(self, original: Original, req_context: object) -> Any:
        """Otherwise a tier is offered only the blocks that are new in RAM."""
        wishes = original(req_context)
        return (
            dataclasses.replace(wishes, policy=type(wishes.policy).REQUEST_LEVEL)
            if self._checks_files
            else wishes
        )

    def _has_pending_push_work(self, original: Original) -> bool:
        return bool(self.saves or self._finished_ids) or original()

    def _update_connector_output(self, original: Original, output: Any) -> Any:
        """vLLM's scheduler reads the same object next, and must find only its own requests in it."""
        received = {one for one in output.finished_recving or () if one.startswith(_ID_PREFIX)}
        if received:
            output.finished_recving = output.finished_recving - received
        result = original(output)
        for request_id, query in list(self.loads.items()):
            if request_id in received or (query.job_ids and not query.is_async):
                del self.loads[request_id]
                query.on_end(request_id not in output.failed_recving)
        return result


def _on_new_request(original: Original, request: interfaces.Request) -> None:
    wishes = request.kv_transfer_params
    if (request.cache_salt or "").startswith(TRANSIENT_SALT):
        request.kv_transfer_params = {"max_offload_tokens": 0}
    try:
        original(request)
    finally:
        request.kv_transfer_params = wishes


def _remove_pending_job(original: Original, job_id: int, ids: list[int] | None) -> None:
    """vLLM does not expect a block twice in one save."""
    original(job_id, list(set(ids or ())))


class _Query:
    """A load that is not `is_async` ends within its step, and reports no end."""

    on_end: Callable[[bool], None]

    def __init__(self, tiers: TiersAdapter, carrier: interfaces.Request, num_blocks: int) -> None:
        self._tiers, self._carrier, self._num_blocks = tiers, carrier, num_blocks
        self._num_matched_tokens = 0
        self.is_async = True
        self.job_ids: list[int] = []

    def match(self, num_present_blocks: int) -> int | None:
        tiers = self._tiers
        first = num_present_blocks - num_present_blocks % tiers.blocks_per_chunk
        with stateless.looking_up(tiers.connector.connector_scheduler, self._carrier, tiers.groups):
            num_tokens, self.is_async = tiers.connector.get_num_new_matched_tokens(
                self._carrier, first * tiers.block_size
            )
        if num_tokens is None:
            tiers.has_unanswered_query = True
            return None
        end = min(first + num_tokens // tiers.block_size, self._num_blocks)
        self._num_matched_tokens = (end - first) * tiers.block_size
        return end

    def load(self, tables: BlockTables, on_end: Callable[[bool], None]) -> Tier:
        from vllm.v1.core.kv_cache_manager import KVCacheBlocks

        connector, carrier = self._tiers.connector, self._carrier
        blocks = KVCacheBlocks(self._tiers.by_group(tables))
        connector.update_state_after_alloc(carrier, blocks, self._num_matched_tokens)
        self.on_end, self._tiers.loads[carrier.request_id] = on_end, self
        sources = compat.hit_sources(connector, carrier, self._num_matched_tokens)
        tiers = {_TIERS.get(source, Tier.REMOTE) for source in sources}
        return max(tiers, key=list(Tier).index, default=Tier.RAM)

    def close(self) -> None:
        is_loading = self._tiers.loads.pop(self._carrier.request_id, None) is not None
        self._tiers.finish(self._carrier, self.job_ids if is_loading else ())
