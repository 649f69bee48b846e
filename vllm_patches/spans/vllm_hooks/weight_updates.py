"""Noticing that the model's weights have changed, after which no span from before may be spliced.

vLLM's own ways to update weights are known by name. But a trainer may bring its own, as a worker's method or
followed by a reset of the prefix cache. So with offloading, the fingerprint is taken again after those.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from vllm_patches.core.log import logger
from vllm_patches.spans.planning.keys import is_our_hash
from vllm_patches.spans.vllm_hooks.engine import SpanCache
from vllm_patches.spans.vllm_hooks.fingerprint import fingerprint
from vllm_patches.spans.vllm_hooks.tiers import TiersAdapter

_UPDATES = ("reload_weights", "update_weights", "finish_weight_update")


class WeightWatch:
    def __init__(self, cache: SpanCache, engine: Any, tiers: TiersAdapter | None) -> None:
        self._cache, self._executor, self._tiers = cache, engine.model_executor, tiers
        self._needs_fingerprint = False
        # The engine's method takes its clients' calls. Those that the engine makes itself go past it.
        original = functools.partial(type(engine).collective_rpc, weakref.proxy(engine))

        # vLLM converts a client's arguments by this signature.
        @functools.wraps(original)
        def collective_rpc(method: object, *args: Any, **kwargs: Any) -> Any:
            self._needs_fingerprint = True
            if method in _UPDATES:
                self._forget_spans()
            return original(method, *args, **kwargs)

        engine.collective_rpc = collective_rpc

    def reset_prefix_cache(self, original: Callable[[object], bool], manager: object) -> bool:
        """vLLM refuses while any block is held."""
        self._needs_fingerprint = True
        if offloading := self._cache.planner.offloading:
            offloading.give_up_unwanted_loads()
        return original(manager)

    def before_step(self) -> None:
        """Not sooner, and only for a step with work: while an engine is paused, its weights may be gone."""
        cache, offloading = self._cache, self._cache.planner.offloading
        if not (self._needs_fingerprint and offloading):
            return
        if not ((cache.states or cache.librarian) and cache.scheduler.has_unfinished_requests()):
            return
        self._needs_fingerprint = False
        model = fingerprint(self._cache.scheduler.vllm_config, self._executor)
        if model != offloading.model:
            self._forget_spans()
            offloading.model = model
            logger.info(
                "span_cache: the weights have changed, and the fingerprint is now %s", model.hex()[:16]
            )

    def _forget_spans(self) -> None:
        """Requests that are under way lease their sources again, and so compute them again."""
        cache, planner = self._cache, self._cache.planner
        planner.release_sources()
        if cache.librarian:
            cache.librarian.library.give_up_all_blocks()
            cache.librarian.library.cache_was_reset()
        if planner.offloading:
            planner.offloading.give_up_all()
        if self._tiers:
            self._tiers.saves.clear()
        planner.sources.retire_all()
        pool = cache.scheduler.kv_cache_manager.block_pool
        if cache.inventory:
            ours = [one.block_id for one in pool.blocks if one.block_hash and is_our_hash(one.block_hash)]
            cache.inventory.cached.drop_blocks(ours)
            cache.inventory.catalogue.pool_was_emptied()
        planner.probes.forget_choices()
