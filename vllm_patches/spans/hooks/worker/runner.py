"""Wrappers around the model runner: a step's rows become requests, and its copies run before the pass."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from vllm_patches.core import objects
from vllm_patches.core.watch import WrapperWatch
from vllm_patches.spans.feature import PATCH_NAME
from vllm_patches.spans.hooks import targets
from vllm_patches.spans.hooks.outputs import prefill_only, without
from vllm_patches.spans.hooks.worker.listener import WorkerListener
from vllm_patches.spans.interfaces import (
    ModelRunner,
    NewRequestData,
    Original,
    RunnerRequests,
    SchedulerOutput,
)
from vllm_patches.spans.messages import Step
from vllm_patches.spans.planning.block_sizes import BlockSizes
from vllm_patches.spans.worker.rows import BatchRow, RowTokens, VirtualRequests

if TYPE_CHECKING:
    from vllm_patches.spans.hooks.worker.probe import Scorer
    from vllm_patches.spans.kv.layout import Layer


class SpanWorker:
    """`layers`, `splice` and `scorer` are set once the self-check has passed."""

    splice: Callable[[Sequence[Step]], object]
    layers: Sequence["Layer"] = ()
    scorer: "Scorer | None" = None

    def __init__(self, block_sizes: BlockSizes, watch: WrapperWatch) -> None:
        self.watch, self.block_sizes = watch, block_sizes
        self.listeners: list[WorkerListener] = []
        self.virtual_requests = VirtualRequests(block_sizes)
        self._requests: dict[str, NewRequestData] = {}
        self._expanded_steps: Mapping[str, Step] | None = None
        self._spliced_steps: Mapping[str, Step] | None = None

    def expand(self, output: SchedulerOutput) -> SchedulerOutput:
        """The same step, in which each of our rows is a new request."""
        if self._requests:
            for request_id in (*output.finished_req_ids, *(output.preempted_req_ids or ())):
                if self._requests.pop(request_id, None):
                    for listener in self.listeners:
                        listener.request_left(request_id)
        steps = self._expanded_steps = _steps_of(output)
        if not steps:
            return output
        for new in (new for new in output.scheduled_new_reqs if new.req_id in steps):
            self._requests[new.req_id] = new
            for listener in self.listeners:
                listener.request_came(new)
        expanded = without(output, steps)
        for request_id, step in steps.items():
            request = self._requests[request_id]
            rows = list(self.virtual_requests.rows_of(request_id, request.prefill_token_ids, step))
            for listener in self.listeners:
                listener.rows_laid_out(expanded, request, step, rows)
            for row in rows:
                expanded.scheduled_new_reqs.append(self._as_request(row, request))
                expanded.num_scheduled_tokens[row.request_id] = row.end - row.start
        # Less than vLLM's total where that includes a draft model's tokens for extra rows.
        expanded.total_num_scheduled_tokens = sum(expanded.num_scheduled_tokens.values())
        return expanded

    def _as_request(self, row: BatchRow, request: Any) -> NewRequestData:
        changes: dict[str, object] = {"block_ids": row.block_ids, "num_computed_tokens": row.start}
        if row.tokens is not None:
            changes |= {"req_id": row.request_id, "prompt_token_ids": [], "sampling_params": prefill_only()}
            tokens = changes["prefill_token_ids"] = RowTokens(row.start, row.tokens, row.next_token)
            for listener in self.listeners:
                listener.row_made(request.req_id, row, tokens)
            changes["mm_features"] = [] if row.is_source else request.mm_features
        return dataclasses.replace(request, **changes)

    def run_copies(self, steps: Mapping[str, Step]) -> None:
        if any(step.copies for step in steps.values()):
            adjusted = steps
            for listener in self.listeners:
                adjusted = {key: listener.adjust_copies(key, step) for key, step in adjusted.items()}
            self.splice(list(adjusted.values()))
        self._spliced_steps = steps

    def unfinished_wrapper(self, output: SchedulerOutput) -> str:
        """The method whose wrapper has not done its part for this step, if there is one."""
        if not (steps := _steps_of(output)):
            return ""
        if steps is not self._expanded_steps:
            return "GPUModelRunner.execute_model"
        if steps is not self._spliced_steps:
            return "GPUModelRunner.update_requests"
        rows = (new.prefill_token_ids for new in output.scheduled_new_reqs)
        is_written = all(tokens.is_written for tokens in rows if isinstance(tokens, RowTokens))
        return "" if is_written else "RequestState.add_request"


def _steps_of(output: SchedulerOutput) -> Mapping[str, Step] | None:
    return getattr(output, "span_steps", None)


def attach(runner: ModelRunner, block_sizes: BlockSizes) -> SpanWorker:
    parts = [
        getattr(runner, name, None) for name in ("req_states", "prompt_logprobs_worker", "cudagraph_manager")
    ]
    watch = WrapperWatch(PATCH_NAME, targets.IN_WORKERS, [runner, *parts])
    worker = vars(runner)["span_worker"] = SpanWorker(block_sizes, watch)
    # On the object, so that nothing that happens to the class can remove it.
    objects.wrap(PATCH_NAME, "", runner, "prepare_inputs", functools.partial(_prepare_inputs, worker))
    watch.check()
    return worker


def lost_wrapper(runner: ModelRunner) -> str:
    return vars(runner)["span_worker"].watch.check()


def lost_wrapper_in(worker: Any) -> str:
    """Called in each worker, on the engine's behalf."""
    return lost_wrapper(worker.model_runner)


def _prepare_inputs(
    worker: SpanWorker,
    original: Original,
    scheduler_output: SchedulerOutput,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """The last stop before the forward pass, which must never read slots that a splice has not filled."""
    if method := worker.unfinished_wrapper(scheduler_output):
        worker.watch.lost = worker.watch.check() or f"the model runner did not call the patched {method}"
        raise RuntimeError(f"span_cache: this step cannot be computed correctly, since {worker.watch.lost}")
    batch = original(scheduler_output, *args, **kwargs)
    for listener in worker.listeners:
        listener.batch_prepared(batch)
    if worker.scorer:
        worker.scorer.find_questions(batch)
    return batch


def execute_model(
    original: Original, self: ModelRunner, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any
) -> Any:
    if worker := getattr(self, "span_worker", None):
        for request_id in worker.virtual_requests.take_ids():
            self._remove_request(request_id)
        if steps := _steps_of(scheduler_output):
            worker.watch.check()
            if worker.scorer:
                worker.scorer.begin_step(steps)
        scheduler_output = worker.expand(scheduler_output)
        for listener in worker.listeners:
            listener.step_expanded(scheduler_output)
    return original(self, scheduler_output, *args, **kwargs)


def update_requests(original: Original, self: ModelRunner, scheduler_output: SchedulerOutput) -> None:
    if steps := _steps_of(scheduler_output):
        for listener in vars(self)["span_worker"].listeners:
            listener.before_copies(scheduler_output)
    # The copies come after the original, which may zero the new blocks.
    original(self, scheduler_output)
    if steps:
        vars(self)["span_worker"].run_copies(steps)


def add_request(
    original: Original,
    self: RunnerRequests,
    req_id: str,
    prompt_len: int,
    all_token_ids: Sequence[int],
    *args: Any,
    **kwargs: Any,
) -> None:
    original(self, req_id, prompt_len, all_token_ids, *args, **kwargs)
    if isinstance(row := all_token_ids, RowTokens):
        index = self.req_id_to_index[req_id]
        self.all_token_ids.stage_write(index, row.start, [*row.tokens, row.next_token])
        # One more than the row reaches, so that it counts as an unfinished prefill and yields no token.
        self.prefill_len.np[index] = row.start + len(row.tokens) + 1
        row.is_written = True
