"""Runs the model on the self-check's prompt, before any request arrives."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from vllm.v1.core.sched.output import SchedulerOutput

from vllm_patches.spans.hooks.outputs import new_request
from vllm_patches.spans.hooks.worker.layers import attention_layers
from vllm_patches.spans.interfaces import ModelRunner, Worker
from vllm_patches.spans.messages import Blocks, Row, Step, pop_scores
from vllm_patches.spans.planning.block_sizes import BlockSizes
from vllm_patches.spans.planning.rehearsal import Rehearsal
from vllm_patches.spans.worker import repeated_prompt
from vllm_patches.spans.worker.self_check import Failed

_REQUEST_ID = "span-self-check"


def compute_repeated_prompt(worker: Worker, block_sizes: BlockSizes) -> tuple[Blocks, int]:
    """Returns the prompt's blocks and length. It is computed as a source is, so that path is checked too."""
    runner = worker.model_runner
    block_ids, length = borrow_blocks(runner, block_sizes)
    token = _token(runner)
    edges = itertools.pairwise([*range(0, length, runner.max_num_tokens), length])
    rows = (Row(start, end, [token] * (end - start), next_token=token) for start, end in edges)
    steps: Iterable[Step] = [Step(block_ids, [row], [], False) for row in rows]
    for listener in vars(runner)["span_worker"].listeners:
        steps = listener.steps_of_the_repeated_prompt(steps)
    with _without_attention_sinks(runner, block_sizes), made_up_request(worker, [token], block_ids) as run:
        for step in steps:
            run(step)
    return block_ids, length


def rehearse_request(worker: Worker, block_sizes: BlockSizes, rehearsal: Rehearsal) -> None:
    """Takes the repeated prompt through the steps of a request with spans."""
    runner = worker.model_runner
    block_ids, length = borrow_blocks(runner, block_sizes)
    # The rest is room for a drafter's lookahead.
    length = length * 3 // 4
    # With a drafter, each row takes a token more.
    has_tokens = runner.max_num_tokens >= 6
    rehearsal = rehearsal._replace(
        has_extra_rows=rehearsal.has_extra_rows and has_tokens and runner.max_num_reqs > 1
    )
    steps = rehearsal.steps(block_ids, length, row_length=1 + has_tokens)
    with made_up_request(worker, [_token(runner)] * length, block_ids) as run:
        probed, _ = [run(step) for step in steps]
    if rehearsal.probes and runner.is_last_pp_rank:
        scores = pop_scores(probed.prompt_logprobs_dict, _REQUEST_ID)
        if scores is None or not np.isfinite(scores).all():
            cause = vars(runner)["span_worker"].scorer.failure or "it gave no finite scores"
            raise Failed(f"a probe could not read the model's attention ({cause})")


def _token(runner: ModelRunner) -> int:
    """Both ends of a vocabulary hold reserved tokens, whose embeddings can be zero."""
    return runner.vocab_size // 3


@contextlib.contextmanager
def made_up_request(worker: Worker, tokens: list[int], block_ids: Blocks) -> Iterator[Callable[[Step], Any]]:
    """Gives a function that runs one of the request's steps, and returns the runner's output."""
    request = new_request(_REQUEST_ID, tokens, block_ids)

    def run(step: Step) -> Any:
        output, count = SchedulerOutput.make_empty(), sum(row.end - row.start for row in step.rows)
        output.scheduled_new_reqs = [request]
        output.num_scheduled_tokens, output.total_num_scheduled_tokens = {_REQUEST_ID: count}, count
        output.span_steps = {_REQUEST_ID: step}
        return run_step(worker, output)

    try:
        yield run
    finally:
        output = SchedulerOutput.make_empty()
        output.finished_req_ids = {_REQUEST_ID}
        run_step(worker, output)


def run_step(worker: Worker, output: Any) -> Any:
    """One that the engine's scheduler and its connector know nothing of. Returns the runner's output."""
    with _without_connector(worker.model_runner):
        result: Any = worker.execute_model(output)
        if output.total_num_scheduled_tokens:
            result = worker.sample_tokens(None)
    # The next pass reuses the runner's host buffers, which the device may still be reading.
    torch.get_device_module(worker.model_runner.device).synchronize()
    return result.get_output() if hasattr(result, "get_output") else result


def borrow_blocks(runner: ModelRunner, block_sizes: BlockSizes) -> tuple[Blocks, int]:
    """The pool is still empty, so any blocks will do but block 0, vLLM's null block."""
    num_lanes, block_size = len(block_sizes.lanes), block_sizes.common
    first = 1 + len(block_sizes.recurrent)
    room = (runner.kv_cache_config.num_blocks - first) // num_lanes * block_size
    length = min(repeated_prompt.LENGTH, runner.max_model_len - 1, room)
    if length < repeated_prompt.MIN_LENGTH:
        raise Failed(f"{length} tokens are too few for the self-check")
    count = -(-length // block_size)
    lanes = (list(range(one, one + count)) for one in range(first, first + num_lanes * count, count))
    return block_sizes.join((*lanes, *([state] * count for state in range(1, first)))), length


@contextlib.contextmanager
def _without_connector(runner: ModelRunner) -> Iterator[None]:
    runner.kv_connector.set_disabled(True)
    try:
        yield
    finally:
        runner.kv_connector.set_disabled(False)


@contextlib.contextmanager
def _without_attention_sinks(runner: ModelRunner, block_sizes: BlockSizes) -> Iterator[None]:
    """A sink's share of attention depends on the position, and with it the next layer's KV would."""
    backends = (getattr(attention, "impl", None) for _, _, attention in attention_layers(runner, block_sizes))
    found = (getattr(backend, "sinks", None) for backend in backends)
    saved = [(sinks, sinks.clone()) for sinks in found if sinks is not None]
    for sinks, _ in saved:
        sinks.fill_(-1e4)
    try:
        yield
    finally:
        for sinks, values in saved:
            sinks.copy_(values)
