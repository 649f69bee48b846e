"""The engine's side of the self-check's last stage, in which the workers run a made-up request."""

from collections.abc import Sequence
from typing import Any

from vllm_patches.spans.fallbacks import FallbackReason, Obstacle
from vllm_patches.spans.hooks.engine.adapters import block_sizes_of
from vllm_patches.spans.hooks.engine.data_parallel import wait_for_other_ranks
from vllm_patches.spans.planning.rehearsal import Rehearsal


def run(engine: Any, rehearsal: Rehearsal) -> Obstacle | None:
    from vllm_patches.spans.hooks.worker.start import rehearse

    if obstacle := wait_for_other_ranks(engine, f"rehearsal_{len(rehearsal.shared)}"):
        return obstacle
    arguments = (block_sizes_of(engine.scheduler), rehearsal)
    return obstacle_in(engine.model_executor.collective_rpc(rehearse, args=arguments))


def obstacle_in(reports: Sequence[Any]) -> Obstacle | None:
    for report in reports:
        if report.lost_wrapper:
            return Obstacle(FallbackReason.WRAPPER_LOST, report.lost_wrapper)
    for report in reports:
        if report.failure:
            return Obstacle(FallbackReason.SELF_CHECK, f"it failed the self-check: {report.failure}")
    return None
