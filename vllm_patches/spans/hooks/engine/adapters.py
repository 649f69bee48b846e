"""vLLM's request, block pool and limits, in the shapes that the rest of the span cache asks for."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, cast

from vllm_patches.spans import interfaces as vllm
from vllm_patches.spans import settings
from vllm_patches.spans.engine.interfaces import Lora
from vllm_patches.spans.engine.pool import BlockTables
from vllm_patches.spans.fallbacks import FallbackReason
from vllm_patches.spans.hooks import compat
from vllm_patches.spans.hooks.outputs import unqueued_request
from vllm_patches.spans.interfaces import RECURRENT_CACHE, Block
from vllm_patches.spans.messages import Blocks
from vllm_patches.spans.planning.block_sizes import BlockSizes
from vllm_patches.spans.planning.drafting import Drafting
from vllm_patches.spans.planning.intervals import Interval
from vllm_patches.spans.planning.keys import ApproximateHasher, Document
from vllm_patches.spans.planning.media import Media
from vllm_patches.spans.planning.policies import RequestWithSpans


def is_running(request: vllm.Request) -> bool:
    return request.status.name == "RUNNING"


def lora_of(request: vllm.Request) -> Lora | None:
    lora = request.lora_request
    return Lora(lora.lora_name, lora.lora_path, lora.lora_int_id) if lora else None


def media_of(request: vllm.Request) -> list[Media]:
    places = ((feature.mm_position, feature.identifier) for feature in request.mm_features)
    return [Media(place.offset, place.offset + place.length, key) for place, key in places]


def _drafting_of(config: Any) -> Drafting:
    if config.speculative_config is None:
        return Drafting()
    return Drafting(
        config.num_lookahead_tokens,
        config.num_hash_lookahead_tokens,
        config.speculative_config.max_num_new_slots_for_drafting,
    )


def block_sizes_of(scheduler: vllm.Scheduler) -> BlockSizes:
    managers = scheduler.kv_cache_manager.coordinator.single_type_managers
    recurrent = (group for group, one in enumerate(managers) if type(one).__name__ == RECURRENT_CACHE)
    return BlockSizes(tuple(manager.block_size for manager in managers), tuple(recurrent))


class RequestAdapter:
    def __init__(self, request: vllm.Request, scheduler: vllm.Scheduler) -> None:
        self.original, self._scheduler, self._manager = request, scheduler, scheduler.kv_cache_manager
        self.request_id, self.num_prompt_tokens = request.request_id, request.num_prompt_tokens

    @property
    def hash_block_size(self) -> int:
        return self._manager.block_pool.hash_block_size

    @functools.cached_property
    def media(self) -> Sequence[Media]:
        return media_of(self.original)

    @property
    def num_computed_tokens(self) -> int:
        return self.original.num_computed_tokens

    @num_computed_tokens.setter
    def num_computed_tokens(self, value: int) -> None:
        self.original.num_computed_tokens = value

    @property
    def prompt_token_ids(self) -> Sequence[int]:
        return self.original.prompt_token_ids

    @property
    def num_tokens(self) -> int:
        return self.original.num_tokens

    @property
    def max_tokens(self) -> int:
        return self.original.max_tokens

    @property
    def extra_args(self) -> Mapping[str, object]:
        params = self.original.sampling_params
        return params.extra_args or {} if params else {}

    @property
    def cache_salt(self) -> str | None:
        return self.original.cache_salt

    @property
    def lora(self) -> Lora | None:
        return lora_of(self.original)

    @property
    def extra_hash_keys(self) -> bytes:
        from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys

        # From past the last image on, since one that opens the prompt has no bearing on the sources.
        return ascii(generate_block_hash_extra_keys(self.original, 0, 1, len(self.media))[0]).encode()

    @property
    def is_running(self) -> bool:
        return is_running(self.original)

    @property
    def was_preempted(self) -> bool:
        return self.original.num_preemptions > 0

    def reason_to_run_exactly(self) -> FallbackReason | None:
        request, params = self.original, cast(vllm.SamplingParams, self.original.sampling_params)
        reasons = {
            FallbackReason.PROMPT_EMBEDS: request.prompt_embeds is not None,
            FallbackReason.PROMPT_LOGPROBS: compat.asks_for_prompt_logprobs(params),
            FallbackReason.SKIP_READING_PREFIX_CACHE: params.skip_reading_prefix_cache,
            FallbackReason.KV_TRANSFER: request.kv_transfer_params,
            FallbackReason.KV_HINTS: compat.has_kv_hints(request),
            FallbackReason.STREAMING_INPUT: request.resumable,
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    def with_spans(self, spans: list[Interval]) -> RequestWithSpans:
        request = cast(RequestWithSpans, self.original)
        request.spans = spans
        return request

    def rehash_from(self, block_index: int, hasher: ApproximateHasher) -> None:
        del self.original.block_hashes[self._num_hashes(block_index) :]
        self.original._block_hasher = hasher
        self.original.update_block_hashes()

    def block_hash(self, block_index: int) -> bytes:
        return self.original.block_hashes[self._num_hashes(block_index + 1) - 1]

    def _num_hashes(self, num_blocks: int) -> int:
        return num_blocks * self._scheduler.block_size // self.hash_block_size

    def block_ids(self) -> Blocks:
        return self._manager.get_block_ids(self.request_id)

    def block_tables(self) -> BlockTables:
        return [
            one.req_to_blocks.get(self.request_id, [])
            for one in self._manager.coordinator.single_type_managers
        ]

    def publish_block(self, block_index: int) -> None:
        pool, size = self._manager.block_pool, self._scheduler.block_size
        for group, table in enumerate(self.block_tables()):
            pool.cache_full_blocks(self.original, table, block_index, block_index + 1, size, group)

    def publish_blocks(self, num_tokens: int) -> None:
        self._manager.cache_blocks(self.original, num_tokens)

    def unpublish_blocks_from(self, block_index: int) -> None:
        position = block_index * self._scheduler.block_size
        tables = zip(self.block_ids(), block_sizes_of(self._scheduler).by_group, strict=True)
        self._manager.evict_blocks({block for table, size in tables for block in table[position // size :]})

    def count_cached_tokens(self, spliced: int = 0, holes: int = 0) -> None:
        if own := self.original.prefill_stats:
            external = max(own.num_external_cached_tokens - holes, 0)
            own.set(own.num_prompt_tokens, own.num_local_cached_tokens + spliced, external)
        if spliced > 0 and self._manager.prefix_cache_stats:
            self._manager.prefix_cache_stats.hits += spliced
        # An asynchronous load was reported steps ago, and a counter cannot be lowered.
        if holes and (loads := self._scheduler.connector_prefix_cache_stats) and loads.hits >= holes:
            loads.hits -= holes
            by_source = compat.hits_by_source(loads)
            for source, hits in by_source.items():
                by_source[source], holes = max(hits - holes, 0), max(holes - hits, 0)


class PoolAdapter:
    def __init__(self, scheduler: vllm.Scheduler) -> None:
        self._scheduler, self._pool = scheduler, scheduler.kv_cache_manager.block_pool
        self.block_sizes = block_sizes_of(scheduler)
        managers = scheduler.kv_cache_manager.coordinator.single_type_managers
        self._managers = [managers[lane.group] for lane in self.block_sizes.lanes]
        self._filler = max(settings.PAD_TOKEN.read(), 0)
        self.block_size, self.num_groups = scheduler.block_size, len(self._managers)
        self.drafting = _drafting_of(scheduler.vllm_config)
        # Block 0 is vLLM's null block.
        self.num_usable_blocks = scheduler.kv_cache_config.num_blocks - 1

    @property
    def num_free_blocks(self) -> int:
        return self._pool.get_num_free_blocks()

    def take_cached(self, hashes: Sequence[bytes], only_unused: bool = False) -> BlockTables:
        groups = list(range(self.num_groups))
        found = []
        for block_hash in hashes:
            in_each_group = self._find(block_hash, groups)
            if in_each_group is None or (only_unused and any(block.ref_cnt for block in in_each_group)):
                break
            found.append(in_each_group)
        tables = [[in_each_group[group] for in_each_group in found] for group in groups]
        for table in tables:
            self._pool.touch(table)
        return tables

    def _find(self, block_hash: bytes, groups: list[int]) -> list[Block] | None:
        if self.block_sizes.lanes_are_groups:
            return self._pool.get_cached_block(block_hash, groups)
        lanes = self.block_sizes.lanes
        found = (self._pool.get_cached_block(lane.hash_of(block_hash), [lane.group]) for lane in lanes)
        blocks = [in_one_lane[0] for in_one_lane in found if in_one_lane]
        return blocks if len(blocks) == len(lanes) else None

    def extend(self, tables: BlockTables, length: int) -> None:
        for manager, table in zip(self._managers, tables, strict=True):
            new = self._pool.get_new_blocks(length - len(table))
            table += new
            if self._scheduler.needs_kv_cache_zeroing:
                manager.new_block_ids.extend(block.block_id for block in new)

    def publish(self, document: Document, tables: BlockTables, first: int, end: int) -> None:
        # The pool takes hashes only from a request, and only for full blocks.
        tokens = document.tokens.tolist() + [self._filler] * (-len(document.tokens) % self.block_size)
        request = unqueued_request(f"span-source-{document.key.hex()}", tokens)
        for lane, table in zip(self.block_sizes.lanes, tables, strict=True):
            request.block_hashes = list(map(lane.hash_of, document.hashes))
            # Told this size, the pool takes one hash for each block, whatever the block really holds.
            self._pool.cache_full_blocks(request, table, first, end, self._pool.hash_block_size, lane.group)

    def unpublish(self, tables: BlockTables) -> None:
        self._pool.evict_blocks({block.block_id for table in tables for block in table})

    def free(self, tables: BlockTables) -> None:
        scheduler = self._scheduler
        blocks = [block for in_each_group in zip(*tables, strict=True) for block in in_each_group]
        if scheduler.defer_block_free and scheduler.sched_step_seq > scheduler.processed_step_seq:
            # A step that reads these is still running, and a connector could load into them at any time.
            scheduler.deferred_frees.append((scheduler.sched_step_seq, blocks))
        else:
            # The end of a document is evicted first, since it is no use without the beginning.
            self._pool.free_blocks(reversed(blocks))


class LimitsAdapter:
    def __init__(self, scheduler: vllm.Scheduler) -> None:
        self._scheduler = scheduler

    @property
    def num_running(self) -> int:
        return len(self._scheduler.running)

    @property
    def num_free_rows(self) -> int:
        scheduler = self._scheduler
        return (
            scheduler.max_num_running_reqs
            - len(scheduler.running)
            - scheduler.num_waiting_for_streaming_input
        )

    @property
    def longest_prefill(self) -> int:
        requests = self._scheduler.requests.values()
        return max((r.num_tokens for r in requests if r.num_computed_tokens < r.num_prompt_tokens), default=0)

    def num_tokens_for_one_request(self, num_scheduled_tokens: int) -> int:
        scheduler, config = self._scheduler, self._scheduler.scheduler_config
        if scheduler.use_pp:
            # vLLM can lower a step's budget to balance the pipeline, and does not say by how much.
            return 0
        left = min(scheduler.max_num_scheduled_tokens, config.max_num_batched_tokens) - num_scheduled_tokens
        return min(left, config.long_prefill_token_threshold or left)
