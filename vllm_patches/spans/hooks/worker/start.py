"""Runs in each worker at start: calibrates, verifies, and only then installs the splice."""

import dataclasses
import pkgutil
from collections.abc import Callable, Sequence

import torch
from vllm.model_executor.models.utils import extract_layer_index

from vllm_patches.core.install import layers_of
from vllm_patches.core.log import logger
from vllm_patches.core.patch import Unsupported
from vllm_patches.core.registry import registry
from vllm_patches.spans.feature import PATCH_NAME
from vllm_patches.spans.hooks.worker import flashinfer_prefill, monitors
from vllm_patches.spans.hooks.worker.layers import LayerReader, cache_layers, rotary_frequencies
from vllm_patches.spans.hooks.worker.probe import Scorer
from vllm_patches.spans.hooks.worker.runner import attach, lost_wrapper
from vllm_patches.spans.hooks.worker.self_check_pass import compute_repeated_prompt, rehearse_request
from vllm_patches.spans.interfaces import ModelRunner, RunnerRequests, Worker, require_attributes
from vllm_patches.spans.kv import rope
from vllm_patches.spans.kv.moves import moves
from vllm_patches.spans.messages import Report, Step
from vllm_patches.spans.planning.block_sizes import BlockSizes
from vllm_patches.spans.planning.rehearsal import Rehearsal
from vllm_patches.spans.worker.calibration import calibrate
from vllm_patches.spans.worker.repeated_prompt import first_half_onto_second
from vllm_patches.spans.worker.self_check import Failed, verify


@torch.inference_mode()
def prepare(worker: Worker, block_sizes: BlockSizes, features: Sequence[tuple[str, str]] = ()) -> Report:
    """`features` has the name of each that has a part in the workers, and that part as "module:Class"."""
    return reporting(_prepare, worker, block_sizes, features)


@torch.inference_mode()
def rehearse(worker: Worker, block_sizes: BlockSizes, rehearsal: Rehearsal) -> Report:
    """Only once every worker has passed `prepare`, since they wait for each other in a pass."""
    report = reporting(_rehearse, worker, block_sizes, rehearsal)
    return dataclasses.replace(report, lost_wrapper=lost_wrapper(worker.model_runner))


def _rehearse(worker: Worker, block_sizes: BlockSizes, rehearsal: Rehearsal) -> Report:
    rehearse_request(worker, block_sizes, rehearsal)
    return Report()


def reporting(check: Callable[..., Report], *args: object) -> Report:
    try:
        with monitors.paused():
            return check(*args)
    except (Failed, Unsupported) as error:
        return Report(failure=str(error))
    except Exception as error:
        logger.debug("span_cache: the self-check raised", exc_info=True)
        return Report(failure=f"the self-check raised {type(error).__name__}: {error}")


def _prepare(worker: Worker, block_sizes: BlockSizes, features: Sequence[tuple[str, str]]) -> Report:
    runner = worker.model_runner
    _require_patched_runner(runner, block_sizes)
    span_worker = attach(runner, block_sizes)
    listeners = span_worker.listeners
    for name, path in features:
        if problem := registry.why_without(PATCH_NAME, name):
            raise Failed(f"a worker is without {name}: {problem}")
        listener = pkgutil.resolve_name(path)(name, runner, block_sizes)
        listener.start()
        listeners.append(listener)

    def reader_for(attention: object) -> LayerReader:
        return next(filter(None, (one.reader_for(attention) for one in listeners)), LayerReader())

    # Workers wait for each other in a pass, so it comes before anything that can fail in one of them alone.
    block_ids, length = compute_repeated_prompt(worker, block_sizes)
    if lost := lost_wrapper(runner):
        return Report(lost_wrapper=lost)

    trial = first_half_onto_second(block_ids, length, block_sizes)
    models = [runner.get_model(), *(model for one in listeners for model in one.other_models())]
    ropes = rope.candidates([found for model in models for found in rotary_frequencies(model)])
    layers = [calibrate(layer, ropes, trial) for layer in cache_layers(runner, block_sizes, reader_for)]
    splicer, report = verify(layers, trial, {one.name for one in layers if extract_layer_index(one.name)})
    report = dataclasses.replace(report, max_context_tokens=flashinfer_prefill.max_context_tokens(runner))

    def splice(steps: Sequence[Step]) -> None:
        for some in moves(list(map(block_sizes.in_smallest_blocks, steps)), block_sizes.smallest):
            splicer(some)

    scored = [layer for layer in layers if not any(layer.name in one.unscored_layers() for one in listeners)]
    span_worker.layers = layers
    scorer = Scorer(runner, scored, block_sizes, reader_for, listeners, trial)
    span_worker.splice, span_worker.scorer = splice, scorer
    return dataclasses.replace(report, scoring_failure=scorer.kernel_failure)


def _require_patched_runner(runner: ModelRunner, block_sizes: BlockSizes) -> None:
    (record,) = (record for record in registry.status() if record.name == PATCH_NAME)
    if not layers_of(PATCH_NAME):
        raise Failed(f"in a worker the patch is {record.state}: {record.reason}")
    if not hasattr(runner, "req_states"):
        raise Failed(f"its model runner, {type(runner).__name__}, is not the one that is patched")
    require_attributes((ModelRunner, runner), (RunnerRequests, runner.req_states))
    if type(runner.model_state).__name__ != (
        "MambaHybridModelState" if block_sizes.recurrent else "DefaultModelState"
    ):
        raise Failed(f"it keeps state outside the KV cache ({type(runner.model_state).__name__})")
