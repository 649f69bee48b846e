"""Keeping span KV out of blocks that a connector is still saving.

vLLM's OffloadingConnector lets a finished request's blocks be freed before they are saved. When it sees one
allocated again, it has the workers finish that save just before the forward pass. But it does not see the
blocks of spliced requests, sources and audits, and a splice comes before the forward pass.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from vllm_patches.spans.vllm_hooks import interfaces

Original = Callable[..., Any]

# The connector's set of the blocks that a step may write to, from vLLM 0.36 on and before it.
_WRITTEN_BLOCKS = ("_current_batch_write_candidate_block_ids", "_current_batch_allocated_block_ids")


def offloading_connectors(connector: Any) -> Iterator[Any]:
    """The connector if it is vLLM's OffloadingConnector, or those within a MultiConnector."""
    if any(one.__name__ == "OffloadingConnector" for one in type(connector).__mro__):
        yield connector
    for inner in getattr(connector, "_connectors", ()):
        yield from offloading_connectors(inner)


def missing_attributes(scheduler: interfaces.Scheduler) -> list[str]:
    sides = [one.connector_scheduler for one in offloading_connectors(scheduler.connector)]
    missing = [f"{type(one).__name__}.{_WRITTEN_BLOCKS[0]}" for one in sides if not _written_blocks_name(one)]
    return missing + interfaces.missing_attributes(*((interfaces.OffloadingScheduler, one) for one in sides))


def _written_blocks_name(side: interfaces.OffloadingScheduler) -> str:
    return next((name for name in _WRITTEN_BLOCKS if hasattr(side, name)), "")


def report_all_allocations(scheduler: interfaces.Scheduler) -> None:
    """`block_pool.get_new_blocks` adds to the pool's `span_allocations`."""
    for connector in offloading_connectors(scheduler.connector):
        allocated: set[int] = set()
        vars(scheduler.kv_cache_manager.block_pool).setdefault("span_allocations", []).append(allocated)
        connector.build_connector_meta = functools.partial(
            _report, connector.build_connector_meta, connector.connector_scheduler, allocated
        )


def _report(
    original: Original, side: interfaces.OffloadingScheduler, allocated: set[int], output: object
) -> Any:
    getattr(side, _written_blocks_name(side)).update(allocated)
    allocated.clear()
    return original(output)


class _OncePerStep:
    def __init__(self, original: Callable[[object], None]) -> None:
        self._original = original
        self._last: object = None

    def __call__(self, kv_connector_metadata: object) -> None:
        if kv_connector_metadata is not self._last:
            self._last = kv_connector_metadata
            self._original(kv_connector_metadata)


def finish_saves(runner: interfaces.ModelRunner, output: interfaces.SchedulerOutput) -> None:
    """In a worker, before a step's copies. It brings vLLM's own call of `handle_preemptions` forward."""
    if hasattr(runner.kv_connector, "handle_preemptions"):
        # From vLLM 0.36 on, that call is the first thing in a step.
        return
    connector = getattr(runner.kv_connector, "kv_connector", None)
    if connector is None or output.kv_connector_metadata is None:
        return
    if not isinstance(connector.handle_preemptions, _OncePerStep):
        connector.handle_preemptions = _OncePerStep(connector.handle_preemptions)
    connector.handle_preemptions(output.kv_connector_metadata)
