"""The library's ties to vLLM's engine: the messages from API servers, and the rows of loads in a step."""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from http import HTTPStatus
from typing import Any

from vllm_patches.spans import settings
from vllm_patches.spans.fallbacks import FallbackReason
from vllm_patches.spans.planning.block_sizes import Lane
from vllm_patches.spans.planning.step import Step
from vllm_patches.spans.scheduler.inventory import Inventory
from vllm_patches.spans.scheduler.library import Library, Refusal
from vllm_patches.spans.scheduler.loader import BUSY_CHUNK, IDLE_CHUNK
from vllm_patches.spans.vllm_hooks import interfaces
from vllm_patches.spans.vllm_hooks.adapters import LimitsAdapter, RequestAdapter, is_running
from vllm_patches.spans.vllm_hooks.engine import SpanCache
from vllm_patches.spans.vllm_hooks.outputs import prefill_only, unqueued_request

Original = Callable[..., Any]

# An API server can call any method of an engine by its name. This one is set on the object.
ENGINE_METHOD = "span_library"
_OPERATIONS = ("begin", "load", "end", "page", "remove")


def attach(cache: SpanCache, rows_cost_memory: bool) -> None:
    """For an engine that splices. With some attention backends, each row copies its context."""
    has_routes = settings.ROUTES.read()
    pool = cache.scheduler.kv_cache_manager.block_pool
    cached = CachedBlocksAdapter(pool, cache.admission.pool.block_sizes.lanes)
    cache.inventory = vars(pool)["span_inventory"] = Inventory(
        cache.admission, cached, cache.stats.counts, has_routes
    )
    cache.stats.on_splice = cache.inventory.spliced
    if has_routes:
        cache.librarian = Librarian(cache, cache.inventory, rows_cost_memory)


def listen(engine: Any, cache: SpanCache | None) -> None:
    """For every engine, since one that does not splice has to say why. It has no `cache` if its scheduler is
    not vLLM's."""
    setattr(engine, ENGINE_METHOD, functools.partial(_answer, cache))
    if cache and cache.librarian:
        cache.librarian.engine = weakref.proxy(engine)


def refusal_for(obstacle: FallbackReason) -> Refusal:
    message = f"The engine stores no spans ({obstacle.label}). {obstacle.description}"
    return Refusal(HTTPStatus.NOT_IMPLEMENTED, message)


def _answer(cache: SpanCache | None, operation: str, arguments: Sequence[object]) -> object:
    try:
        if cache is None or cache.obstacle:
            raise refusal_for(cache.obstacle if cache and cache.obstacle else FallbackReason.CONFIGURATION)
        if cache.librarian is None:
            message = f"Set {settings.ROUTES.name}=1 where the engine runs too, not only for the API server."
            raise Refusal(HTTPStatus.NOT_IMPLEMENTED, message)
        if operation not in _OPERATIONS:
            message = "The engine runs another release of vllm-patches than the API server."
            raise Refusal(HTTPStatus.NOT_IMPLEMENTED, message)
        return cache.librarian.call(operation, arguments)
    except Refusal as refusal:
        return refusal.as_answer()


class CachedBlocksAdapter:
    def __init__(self, pool: interfaces.BlockPool, lanes: Sequence[Lane]) -> None:
        self._pool, self._lanes = pool, lanes

    def find(self, hashes: Sequence[bytes]) -> list[int]:
        found: list[int] = []
        # From the end, which is evicted first.
        for block_hash, lane in itertools.product(reversed(hashes), self._lanes):
            if (blocks := self._pool.get_cached_block(lane.hash_of(block_hash), [lane.group])) is None:
                return []
            found.append(blocks[0].block_id)
        return found

    def drop_hashes(self, hashes: Iterable[bytes]) -> int:
        count = 0
        for block_hash, lane in itertools.product(hashes, self._lanes):
            while blocks := self._pool.get_cached_block(lane.hash_of(block_hash), [lane.group]):
                count += self.drop_blocks([blocks[0].block_id])
        return count

    def drop_blocks(self, block_ids: Iterable[int]) -> int:
        pool = self._pool
        blocks = [pool.blocks[one] for one in block_ids if pool.blocks[one].block_hash is not None]
        # Freed without a hash, a block is the first to be used again.
        pool.touch(blocks)
        pool.evict_blocks({block.block_id for block in blocks})
        pool.free_blocks(blocks)
        return len(blocks)


class Librarian:
    """Runs the library within vLLM's steps. Only an engine with the routes turned on has one."""

    def __init__(self, cache: SpanCache, inventory: Inventory, rows_cost_memory: bool) -> None:
        scheduler = self._scheduler = cache.scheduler
        self._cache, self._inventory, self._limits = cache, inventory, LimitsAdapter(scheduler)
        self._rows_cost_memory = rows_cost_memory
        self.engine: Any = None
        self.library = Library(
            cache.admission,
            cache.planner,
            inventory,
            cache.stats.counts,
            self._request_with_salt,
            cache.index,
        )
        self._row_numbers, self._row_in_workers = itertools.count(), ""
        self._has_news = False
        # Data-parallel ranks that step together ask the first of these whether any of them has work.
        for name, wrapper in (
            ("has_unfinished_requests", self._has_unfinished_requests),
            ("has_requests", self._has_requests),
        ):
            setattr(scheduler, name, functools.partial(wrapper, getattr(scheduler, name)))

    def call(self, operation: str, arguments: Sequence[object]) -> object:
        result = getattr(self.library, operation)(*arguments)
        self._has_news |= operation != "page"
        return result

    def schedule(self, original: Original, *args: Any, **kwargs: Any) -> interfaces.SchedulerOutput:
        scheduler, loader = self._scheduler, self.library.loader
        if self._cache.obstacle:
            self.library.step_aside(refusal_for(self._cache.obstacle))
        if self._may_step():
            self.library.restore_pins(scheduler.requests, bool(scheduler.requests))
        if is_loading := bool(loader) and self._may_step():
            self._wake_other_ranks()
            # Blocks are taken first, since vLLM has the workers zero new ones as part of its step.
            loader.begin_step(*scheduler.get_request_counts())
        output = original(*args, **kwargs)
        if self._row_in_workers:
            # Not as finished, which a worker would tell its KV connector.
            output.preempted_req_ids = {*(output.preempted_req_ids or ()), self._row_in_workers}
            self._row_in_workers = ""
        if is_loading:
            loader.end_step(has_computed=self._add_rows(output))
        return output

    def allocate_or_make_room(
        self, original: Original, manager: object, request: interfaces.Request, *args: Any, **kwargs: Any
    ) -> Any:
        """Loads make room for any request. Pins do only for one that does not fit although it is alone."""
        scheduler, loader = self._scheduler, self.library.loader
        if loader.holds_up_waiting_requests and scheduler.running and not is_running(request):
            return None
        blocks = original(manager, request, *args, **kwargs)
        if blocks is None and loader.started:
            if loader.is_overdue and not is_running(request):
                return None
            loader.give_up_blocks()
            blocks = original(manager, request, *args, **kwargs)
        if blocks is None and all(one is request for one in scheduler.running):
            # Blocks that wait for a step to end will soon be free, and may be enough.
            while blocks is None and not scheduler.deferred_frees:
                if not self.library.lend_a_pin(request.request_id):
                    break
                blocks = original(manager, request, *args, **kwargs)
        return blocks

    def reset_prefix_cache(self, original: Original, manager: object) -> bool:
        """vLLM refuses while any block is held."""
        self.library.give_up_all_blocks()
        if was_reset := original(manager):
            self.library.cache_was_reset()
            self._has_news = True
        return was_reset

    def after_step(self) -> None:
        self.library.after_step()
        self._inventory.update_gauges(len(self.library.pins.by_id), self.library.pins.num_blocks)
        self._has_news = False

    def _add_rows(self, output: interfaces.SchedulerOutput) -> bool:
        scheduler, num_live = self._scheduler, output.total_num_scheduled_tokens
        steps = getattr(output, "span_steps", {})
        num_extra_rows = sum(len(step.rows) - 1 for step in steps.values())
        num_rows = self._limits.num_free_rows - num_extra_rows
        if self._rows_cost_memory:
            num_rows = 0 if steps else min(num_rows, 1)
        budget = min(scheduler.max_num_scheduled_tokens, scheduler.scheduler_config.max_num_batched_tokens)
        num_live_rows = len(output.num_scheduled_tokens) + num_extra_rows
        budget -= num_live + num_live_rows * self._cache.admission.pool.drafting.num_tokens_per_row
        num_tokens = min(budget, BUSY_CHUNK if scheduler.requests else IDLE_CHUNK)
        # vLLM counts the steps that have tokens, to know when freed blocks are no longer being written.
        was_not_counted = scheduler.defer_block_free and not num_live
        scheduler.sched_step_seq += was_not_counted
        rows = self.library.loader.take_rows(num_tokens, num_rows)
        if not rows:
            scheduler.sched_step_seq -= was_not_counted
            return False
        # vLLM passes over an id that it does not know when the results come back, as for an aborted request.
        row_id = self._row_in_workers = f"\0span-load-{next(self._row_numbers)}"
        count = sum(row.end - row.start for row in rows)
        output.scheduled_new_reqs = [*output.scheduled_new_reqs, _as_request(row_id)]
        output.num_scheduled_tokens = {**output.num_scheduled_tokens, row_id: count}
        output.total_num_scheduled_tokens += count
        step = self._cache.admission.pool.block_sizes.with_lanes_joined(Step((), rows, [], is_last=False))
        vars(output)["span_steps"] = {**steps, row_id: step}
        return True

    def _request_with_salt(self, salt: str | None) -> RequestAdapter:
        request = unqueued_request("span-library", [0])
        request.cache_salt = salt
        return RequestAdapter(request, self._scheduler)

    def _may_step(self) -> bool:
        is_up = getattr(self.engine, "is_running", lambda: True)
        return self._scheduler.pause_state.name == "UNPAUSED" and is_up()

    def _has_unfinished_requests(self, original: Original) -> bool:
        return original() or (self.library.needs_a_step and self._may_step())

    def _has_requests(self, original: Original) -> bool:
        """A step without tokens takes the gauges to the front end."""
        return original() or (self._has_news and self._may_step())

    def _wake_other_ranks(self) -> None:
        """The ranks of a mixture of experts share each forward pass. A request would wake them."""
        from vllm.v1.engine import EngineCoreOutputs

        engine = self.engine
        if hasattr(engine, "current_wave") and not engine.engines_running:
            engine.engines_running = True
            if engine.has_coordinator:
                engine.output_queue.put_nowait((-1, EngineCoreOutputs(start_wave=engine.current_wave)))


def _as_request(row_id: str) -> interfaces.NewRequestData:
    """The workers make a request of each row, from this one. Its one token is never computed."""
    from vllm.v1.core.sched.output import NewRequestData

    return NewRequestData(
        req_id=row_id,
        prompt_token_ids=[0],
        prefill_token_ids=[0],
        mm_features=[],
        sampling_params=prefill_only(),
        pooling_params=None,
        block_ids=(),
        num_computed_tokens=0,
        lora_request=None,
    )
