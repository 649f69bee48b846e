"""Runs in each worker at start: computes the self-check's prompt, and sets the worker up if it passes."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput

from vllm_patches.core.registry import registry
from vllm_patches.spans.kv import rope
from vllm_patches.spans.kv.moves import moves
from vllm_patches.spans.kv.torch_splice import Layer
from vllm_patches.spans.planning.step import Blocks, Row, Step
from vllm_patches.spans.vllm_hooks.outputs import prefill_only
from vllm_patches.spans.vllm_hooks.worker import SpanWorker
from vllm_patches.spans.worker import self_check
from vllm_patches.spans.worker.self_check import Failed, Report

_LENGTH = 128
_ID = "span-self-check"


@torch.inference_mode()
def prepare(worker: Any, block_size: int) -> Report:
    runner = worker.model_runner
    try:
        (record,) = (record for record in registry.status() if record.name == "span_cache")
        if record.state != "applied":
            raise Failed(f"in a worker the patch is {record.state}: {record.reason}")
        if not hasattr(runner, "req_states"):
            raise Failed(f"its model runner, {type(runner).__name__}, is not the one that is patched")
        if type(runner.model_state).__name__ != "DefaultModelState":
            raise Failed(f"it keeps state outside the KV cache ({type(runner.model_state).__name__})")
        groups = runner.kv_cache_config.kv_cache_groups
        room = (runner.kv_cache_config.num_blocks - 1) // len(groups) * block_size
        length = min(_LENGTH, runner.max_model_len - 1, room)
        count = -(-length // block_size)
        blocks = tuple(list(range(1 + g * count, 1 + (g + 1) * count)) for g in range(len(groups)))
        runner.span_worker = SpanWorker(block_size)
        # Before anything that can fail in one worker alone, since the others would wait for it.
        _compute(worker, blocks, length)
        layers, ropes = list(_layers(runner)), rope.candidates(runner.get_model())
        splicer, report = self_check.run(layers, ropes, blocks, block_size, length)
        runner.span_worker.splice = lambda steps: [splicer(batch) for batch in moves(steps, block_size)]
        return report
    except Failed as error:
        return Report(failure=str(error))
    except Exception as error:
        return Report(failure=f"the self-check raised {type(error).__name__}: {error}")


def _attention_layers(runner: Any) -> Iterator[tuple[int, str, Any]]:
    for number, group in enumerate(runner.kv_cache_config.kv_cache_groups):
        for name in group.layer_names:
            yield number, name, runner.compilation_config.static_forward_context[name]


def _layers(runner: Any) -> Iterator[Layer]:
    for group, name, layer in _attention_layers(runner):
        if getattr(layer, "kv_sharing_target_layer_name", None):
            continue
        cache = layer.kv_cache
        width = layer.head_size + getattr(layer, "head_size_v", layer.head_size)
        if cache.dim() != 4 or (cache.shape[1], cache.shape[3]) != (layer.num_kv_heads, width):
            raise Failed(f"the cache of {name} has a layout that cannot be read: {tuple(cache.shape)}")
        if cache.dtype == torch.uint8:
            from vllm.platforms import current_platform

            cache = cache.view(
                torch.float8_e5m2 if "e5m2" in layer.kv_cache_dtype else current_platform.fp8_dtype()
            )
        yield Layer(cache, layer.head_size, group)


def _compute(worker: Any, blocks: Blocks, length: int) -> None:
    """As a source would be computed, so that this path is checked too."""
    runner = worker.model_runner
    # Both ends of a vocabulary hold reserved tokens, whose embeddings can be zero.
    token = runner.vocab_size // 3
    request = NewRequestData(
        req_id=_ID,
        prompt_token_ids=[token],
        prefill_token_ids=[token],
        mm_features=[],
        sampling_params=prefill_only(),
        pooling_params=None,
        block_ids=blocks,
        num_computed_tokens=0,
        lora_request=None,
    )
    with _undisturbed(runner):
        for start in range(0, length, runner.max_num_tokens):
            count = min(runner.max_num_tokens, length - start)
            output = SchedulerOutput.make_empty()
            output.scheduled_new_reqs = [request]
            output.num_scheduled_tokens, output.total_num_scheduled_tokens = {_ID: count}, count
            output.span_steps = {_ID: Step(blocks, [Row(start, start + count, [token] * count)], [], False)}
            worker.execute_model(output)
            worker.sample_tokens(None)
            # The runner reuses its host buffers, trusting the engine not to run ahead.
            torch.get_device_module(runner.device).synchronize()
        output = SchedulerOutput.make_empty()
        output.finished_req_ids = {_ID}
        worker.execute_model(output)


@contextlib.contextmanager
def _undisturbed(runner: Any) -> Iterator[None]:
    """No connector, and no attention sinks, whose share of attention depends on the position."""
    found = (
        getattr(getattr(layer, "impl", None), "sinks", None) for _, _, layer in _attention_layers(runner)
    )
    saved = [(sinks, sinks.clone()) for sinks in found if sinks is not None]
    for sinks, _ in saved:
        sinks.fill_(-1e4)
    runner.kv_connector.set_disabled(True)
    try:
        yield
    finally:
        runner.kv_connector.set_disabled(False)
        for sinks, values in saved:
            sinks.copy_(values)
