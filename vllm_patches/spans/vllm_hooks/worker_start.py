"""Runs in each worker at start: calibrates, verifies, and only then installs the splice."""

import dataclasses
from collections.abc import Callable, Sequence

import torch
from vllm.model_executor.models.utils import extract_layer_index

from vllm_patches.core.install import layers_of
from vllm_patches.core.registry import registry
from vllm_patches.spans.kv import rope
from vllm_patches.spans.kv.moves import moves
from vllm_patches.spans.planning.block_sizes import BlockSizes
from vllm_patches.spans.planning.rehearsal import Rehearsal
from vllm_patches.spans.planning.step import Step
from vllm_patches.spans.vllm_hooks import flashinfer_prefill, monitors, mrope
from vllm_patches.spans.vllm_hooks.drafter import Drafter
from vllm_patches.spans.vllm_hooks.effect import PATCH_NAME
from vllm_patches.spans.vllm_hooks.interfaces import ModelRunner, RunnerRequests, Worker
from vllm_patches.spans.vllm_hooks.layers import (
    cache_layers,
    expands_contexts,
    require_attributes,
    rotary_frequencies,
)
from vllm_patches.spans.vllm_hooks.probe import Scorer
from vllm_patches.spans.vllm_hooks.self_check_pass import compute_repeated_prompt, rehearse_request
from vllm_patches.spans.vllm_hooks.worker import attach, lost_wrapper
from vllm_patches.spans.worker.calibration import calibrate
from vllm_patches.spans.worker.repeated_prompt import first_half_onto_second
from vllm_patches.spans.worker.self_check import Failed, Report, verify


@torch.inference_mode()
def prepare(worker: Worker, block_sizes: BlockSizes) -> Report:
    return _reporting(_prepare, worker, block_sizes)


@torch.inference_mode()
def rehearse(worker: Worker, block_sizes: BlockSizes, rehearsal: Rehearsal) -> Report:
    """Only once every worker has passed `prepare`, since they wait for each other in a pass."""
    report = _reporting(_rehearse, worker, block_sizes, rehearsal)
    return dataclasses.replace(report, lost_wrapper=lost_wrapper(worker.model_runner))


def _rehearse(worker: Worker, block_sizes: BlockSizes, rehearsal: Rehearsal) -> Report:
    rehearse_request(worker, block_sizes, rehearsal)
    return Report()


def _reporting(check: Callable[..., Report], *args: object) -> Report:
    try:
        with monitors.paused():
            return check(*args)
    except Failed as error:
        return Report(failure=str(error))
    except Exception as error:
        return Report(failure=f"the self-check raised {type(error).__name__}: {error}")


def _prepare(worker: Worker, block_sizes: BlockSizes) -> Report:
    runner = worker.model_runner
    _require_patched_runner(runner)
    span_worker = attach(runner, block_sizes)
    span_worker.mrope = mrope.attach(runner)
    draft_model = runner.get_draft_model()
    if draft_model is not None:
        span_worker.drafter = Drafter(runner, block_sizes)
    # Workers wait for each other in a pass, so it comes before anything that can fail in one of them alone.
    block_ids, length = compute_repeated_prompt(worker, block_sizes)
    if lost := lost_wrapper(runner):
        return Report(lost_wrapper=lost)

    trial = first_half_onto_second(block_ids, length, block_sizes)
    models = [model for model in (runner.get_model(), draft_model) if model is not None]
    ropes = rope.candidates([found for model in models for found in rotary_frequencies(model)])
    layers = [calibrate(layer, ropes, trial) for layer in cache_layers(runner, block_sizes)]
    splicer, report = verify(layers, trial, {one.name for one in layers if extract_layer_index(one.name)})
    report = dataclasses.replace(
        report,
        max_context_tokens=flashinfer_prefill.max_context_tokens(runner),
        expands_contexts=expands_contexts(runner),
    )

    def splice(steps: Sequence[Step]) -> None:
        for some in moves(list(map(block_sizes.in_smallest_blocks, steps)), block_sizes.smallest):
            splicer(some)

    draft_layers = span_worker.drafter.layer_names if span_worker.drafter else ()
    own_layers = [layer for layer in layers if layer.name not in draft_layers]
    span_worker.layers = layers
    span_worker.splice, span_worker.scorer = splice, Scorer(runner, own_layers, block_sizes)
    return report


def _require_patched_runner(runner: ModelRunner) -> None:
    (record,) = (record for record in registry.status() if record.name == PATCH_NAME)
    if not layers_of(PATCH_NAME):
        raise Failed(f"in a worker the patch is {record.state}: {record.reason}")
    if not hasattr(runner, "req_states"):
        raise Failed(f"its model runner, {type(runner).__name__}, is not the one that is patched")
    require_attributes((ModelRunner, runner), (RunnerRequests, runner.req_states))
    if type(runner.model_state).__name__ != "DefaultModelState":
        raise Failed(f"it keeps state outside the KV cache ({type(runner.model_state).__name__})")
