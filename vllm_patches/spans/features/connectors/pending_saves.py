"""Keeping span KV out of blocks that a connector is still saving.

vLLM's OffloadingConnector lets a finished request's blocks be freed before they are saved. When it sees one
allocated again, it has the workers finish that save just before the forward pass. But it does not see the
blocks of spliced requests, sources and background jobs, and a splice comes before the forward pass.
"""

import functools
from collections.abc import Iterator
from typing import Any, cast

from vllm_patches.core.patch import Unsupported
from vllm_patches.spans import interfaces
from vllm_patches.spans.hooks import compat
from vllm_patches.spans.hooks.engine.listener import Listener
from vllm_patches.spans.hooks.worker.listener import WorkerListener
from vllm_patches.spans.interfaces import Original


def offloading_connectors(connector: Any) -> Iterator[Any]:
    """The connector if it is vLLM's OffloadingConnector, or those within a MultiConnector."""
    from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector

    if isinstance(connector, OffloadingConnector):
        yield connector
    for inner in getattr(connector, "_connectors", ()):
        yield from offloading_connectors(inner)


def check(connector: Any) -> None:
    for side in (one.connector_scheduler for one in offloading_connectors(connector)):
        if compat.written_blocks(side) is None:
            raise Unsupported(f"this vLLM has no {type(side).__name__}.{compat.WRITTEN_BLOCKS[0]}")


def report_all_allocations(listener: Listener) -> None:
    scheduler = listener.scheduler
    for connector in offloading_connectors(scheduler.connector):
        allocated: set[int] = set()
        listener.wrap(
            scheduler.kv_cache_manager.block_pool, "get_new_blocks", functools.partial(_note, allocated)
        )
        listener.wrap(
            connector,
            "build_connector_meta",
            functools.partial(_report, connector.connector_scheduler, allocated),
        )


def _note(allocated: set[int], original: Original, *args: Any, **kwargs: Any) -> Any:
    blocks = original(*args, **kwargs)
    allocated.update(block.block_id for block in blocks)
    return blocks


def _report(side: object, allocated: set[int], original: Original, output: object) -> Any:
    cast(set[int], compat.written_blocks(side)).update(allocated)
    allocated.clear()
    return original(output)


class SavesBeforeCopies(WorkerListener):
    """Brings vLLM's own call of `handle_preemptions` forward, in the releases that make it after the
    copies."""

    _connector: Any = None
    _last_metadata: object = None

    def start(self) -> None:
        if not compat.finishes_saves_first(self.runner.kv_connector):
            self._connector = getattr(self.runner.kv_connector, "kv_connector", None)
        if self._connector is not None:
            self.wrap(self._connector, "handle_preemptions", self._once_a_step)

    def before_copies(self, output: interfaces.SchedulerOutput) -> None:
        if self._connector is not None and output.kv_connector_metadata is not None:
            self._connector.handle_preemptions(output.kv_connector_metadata)

    def _once_a_step(self, original: Original, kv_connector_metadata: object) -> None:
        if kv_connector_metadata is not self._last_metadata:
            self._last_metadata = kv_connector_metadata
            original(kv_connector_metadata)
