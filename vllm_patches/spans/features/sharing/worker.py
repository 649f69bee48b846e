"""Runs in each worker after the self-check of splicing: checks sharing, and only then turns it on."""

import torch

from vllm_patches.spans.features.sharing.attention import SharedAttentionBuilder, describe
from vllm_patches.spans.features.sharing.shift_lines import ShiftLines
from vllm_patches.spans.hooks.worker import monitors
from vllm_patches.spans.hooks.worker.layers import attention_groups
from vllm_patches.spans.interfaces import ModelRunner, Worker
from vllm_patches.spans.worker.self_check import Failed


@torch.inference_mode()
def prepare(worker: Worker) -> str:
    """Why this worker cannot read shared blocks, if it cannot."""
    try:
        with monitors.paused():
            _prepare(worker.model_runner)
    except Exception as error:
        return describe(error)
    return ""


def _prepare(runner: ModelRunner) -> None:
    span_worker, modules = vars(runner)["span_worker"], runner.compilation_config.static_forward_context
    calibrated, tables = {layer.name: layer for layer in span_worker.layers}, []
    for group in attention_groups(runner):
        builder = group.get_metadata_builder()
        if not isinstance(builder, SharedAttentionBuilder):
            raise Failed(f"the model runs on another attention backend, {group.backend.get_name()}")
        if builder.shifts is None:
            raise Failed(builder.failure)
        for name in group.layer_names:
            if calibrated[name].cache.shape[2] != span_worker.block_sizes.common:
                raise Failed("the attention backend divides blocks into smaller pages")
            builder.check(calibrated[name], modules[name].kv_cache)
        tables.append(builder.shifts)
    if tables:
        span_worker.listeners.append(
            ShiftLines(tables, len(tables[0].lines), runner, span_worker.block_sizes)
        )
