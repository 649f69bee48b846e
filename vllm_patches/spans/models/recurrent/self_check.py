"""In each worker at the start: a copied state and a chain of rows must give the state that one row gives."""

import itertools
import statistics
from collections.abc import Iterator

import torch
from vllm.v1.core.kv_cache_utils import KVCacheBlockCopy
from vllm.v1.core.sched.output import SchedulerOutput

from vllm_patches.spans.hooks.worker.self_check_pass import borrow_blocks, made_up_request, run_step
from vllm_patches.spans.hooks.worker.start import reporting
from vllm_patches.spans.interfaces import ModelRunner, Worker
from vllm_patches.spans.messages import Blocks, Report, Row, Step
from vllm_patches.spans.planning.block_sizes import BlockSizes
from vllm_patches.spans.worker.self_check import Failed

# Relative error. A row that misses the one before it is off by about 1.
_TOLERANCES = {torch.float32: 0.02, torch.float16: 0.05, torch.bfloat16: 0.15}
# The later rows are shorter than a convolution, which must therefore reach back through them all.
_EDGES = (0, 4, 5, 6, 7)


@torch.inference_mode()
def check(worker: Worker, block_sizes: BlockSizes) -> Report:
    return reporting(_check, worker, block_sizes)


def _check(worker: Worker, block_sizes: BlockSizes) -> Report:
    runner, groups = worker.model_runner, block_sizes.recurrent
    here, _ = borrow_blocks(runner, block_sizes)
    spare = dict(zip(groups, itertools.count(max(map(max, here)) + 1)))
    if max(spare.values()) >= runner.kv_cache_config.num_blocks:
        raise Failed("the KV cache has no room for a second recurrent state")
    there = tuple(
        [spare[group]] * len(table) if group in spare else table for group, table in enumerate(here)
    )
    tokens = [runner.vocab_size // 3 + 7 * number for number in range(_EDGES[-1] + 1)]
    first, *rows = (Row(*edges) for edges in itertools.pairwise(_EDGES))
    copying = SchedulerOutput.make_empty()
    copying.kv_cache_block_copies = [KVCacheBlockCopy(here[group][0], spare[group]) for group in groups]
    size = runner.max_num_reqs
    with made_up_request(worker, tokens, here) as run:
        run(Step(here, [first], [], False))
        run_step(worker, copying)
        run(Step(here, [Row(first.end, _EDGES[-1])], [], False))
        for start in range(0, len(rows), size):
            run(Step(there, rows[start : start + size], [], False))
    # The median, because rounding can send the odd token of a mixture of experts to another expert.
    error = statistics.median_low(_errors(runner, groups, here, there))
    if not error <= (limit := _TOLERANCES[runner.model_config.dtype]):
        raise Failed(f"chained rows give another state than one row, by {error:.2g} where {limit} is allowed")
    return Report(error=error)


def _errors(runner: ModelRunner, groups: tuple[int, ...], here: Blocks, there: Blocks) -> Iterator[float]:
    """For each recurrent layer, the largest in any part of its state."""
    for group in groups:
        for name in runner.kv_cache_config.kv_cache_groups[group].layer_names:
            parts = runner.compilation_config.static_forward_context[name].kv_cache
            pairs = ((part[here[group][0]].float(), part[there[group][0]].float()) for part in parts)
            errors = torch.stack([(other - one).norm() / one.norm() for one, other in pairs])
            yield errors.nan_to_num(torch.inf).max().item()
