"""Wrappers around the model runner: a step's rows become requests, and its copies run before the pass."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from vllm_patches.core.watch import WrapperWatch
from vllm_patches.spans.planning.block_sizes import BlockSizes
from vllm_patches.spans.planning.step import Step
from vllm_patches.spans.vllm_hooks import effect, pending_saves, targets
from vllm_patches.spans.vllm_hooks.interfaces import (
    ModelRunner,
    NewRequestData,
    RunnerRequests,
    SchedulerOutput,
)
from vllm_patches.spans.vllm_hooks.outputs import prefill_only, without
from vllm_patches.spans.vllm_hooks.probe import Scorer
from vllm_patches.spans.worker.rows import BatchRow, VirtualRequests

if TYPE_CHECKING:
    from vllm_patches.spans.kv.layout import Layer
    from vllm_patches.spans.vllm_hooks.drafter import Drafter
    from vllm_patches.spans.vllm_hooks.mrope import Positions
    from vllm_patches.spans.worker.shift_lines import ShiftLines

Original = Callable[..., Any]


class RowTokens(list[int]):
    """To vLLM, an empty prompt. `add_request` below then writes just the tokens that the row computes."""

    # Under M-RoPE, the row's positions in each dimension.
    positions: Sequence[list[int]] | None = None

    def __init__(self, start: int, tokens: Sequence[int], next_token: int) -> None:
        self.start, self.tokens, self.next_token, self.is_written = start, tokens, next_token, False


class SpanWorker:
    """`layers`, `splice` and `scorer` are set once the self-check has passed, and `shift_lines` once that of
    sharing has. `drafter` is one with KV."""

    splice: Callable[[Sequence[Step]], object]
    layers: Sequence["Layer"] = ()
    scorer: Scorer | None = None
    shift_lines: "ShiftLines | None" = None
    mrope: "Positions | None" = None
    drafter: "Drafter | None" = None

    def __init__(self, block_sizes: BlockSizes, watch: WrapperWatch) -> None:
        self.watch, self.block_size = watch, block_sizes.common
        self.virtual_requests = VirtualRequests(block_sizes)
        self._requests: dict[str, NewRequestData] = {}
        self._expanded_steps: Mapping[str, Step] | None = None
        self._spliced_steps: Mapping[str, Step] | None = None

    def expand(self, output: SchedulerOutput) -> SchedulerOutput:
        """The same step, in which each of our rows is a new request."""
        if self._requests:
            for request_id in (*output.finished_req_ids, *(output.preempted_req_ids or ())):
                if self._requests.pop(request_id, None) and self.mrope:
                    self.mrope.remove(request_id)
                if self.shift_lines:
                    self.shift_lines.remove(request_id)
        steps = self._expanded_steps = _steps_of(output)
        if not steps:
            return output
        for new in (new for new in output.scheduled_new_reqs if new.req_id in steps):
            self._requests[new.req_id] = new
            if self.mrope:
                self.mrope.add(new)
        expanded = without(output, steps)
        for request_id, step in steps.items():
            request = self._requests[request_id]
            rows = list(self.virtual_requests.rows_of(request_id, request.prefill_token_ids, step))
            if self.shift_lines:
                self.shift_lines.add_step(request_id, step, rows)
            if request.mm_features:
                _move_encoder_inputs(expanded, request_id, rows)
            for row in rows:
                expanded.scheduled_new_reqs.append(_as_request(row, request, self.mrope))
                expanded.num_scheduled_tokens[row.request_id] = row.end - row.start
        # Less than vLLM's total where that includes a draft model's tokens for extra rows.
        expanded.total_num_scheduled_tokens = sum(expanded.num_scheduled_tokens.values())
        return expanded

    def run_copies(self, steps: Mapping[str, Step]) -> None:
        if any(step.copies for step in steps.values()):
            mrope = self.mrope
            self.splice([mrope.with_real_shifts(key, step) if mrope else step for key, step in steps.items()])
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


def _is_our_row(request: NewRequestData) -> bool:
    """A virtual request, or the audit's. vLLM has allocated no slots past their ends."""
    return isinstance(request.prefill_token_ids, RowTokens) or request.req_id.startswith("\0span-")


def _move_encoder_inputs(output: SchedulerOutput, request_id: str, rows: Sequence[BatchRow]) -> None:
    """The runner finds the images to encode through a row's id, and the request's own may be a source's."""
    if request_id in output.scheduled_encoder_inputs:
        with_images = next(row.request_id for row in rows if not row.is_source)
        inputs = output.scheduled_encoder_inputs = dict(output.scheduled_encoder_inputs)
        inputs[with_images] = inputs.pop(request_id)
    # From vLLM 0.33 on, these drop the pixels of images that are passed. A virtual request has none to drop.
    if rows[-1].tokens is not None and request_id in getattr(output, "encoder_input_updates", ()):
        updates = vars(output)["encoder_input_updates"] = dict(vars(output)["encoder_input_updates"])
        del updates[request_id]


def _as_request(row: BatchRow, request: Any, mrope: "Positions | None") -> NewRequestData:
    changes: dict[str, object] = {"block_ids": row.block_ids, "num_computed_tokens": row.start}
    if row.tokens is not None:
        changes |= {"req_id": row.request_id, "prompt_token_ids": [], "sampling_params": prefill_only()}
        tokens = changes["prefill_token_ids"] = RowTokens(row.start, row.tokens, row.next_token)
        tokens.positions = mrope.of_row(request.req_id, row) if mrope else None
        changes["mm_features"] = [] if row.is_source else request.mm_features
    return dataclasses.replace(request, **changes)


def attach(runner: ModelRunner, block_sizes: BlockSizes) -> SpanWorker:
    parts = [
        getattr(runner, name, None) for name in ("req_states", "prompt_logprobs_worker", "cudagraph_manager")
    ]
    watch = WrapperWatch(effect.PATCH_NAME, targets.WORKER, [runner, *parts])
    worker = vars(runner)["span_worker"] = SpanWorker(block_sizes, watch)
    # On the object, so that nothing that happens to the class can remove it.
    shadowed = vars(runner).get("prepare_inputs")
    runner.prepare_inputs = functools.partial(_prepare_inputs, shadowed, runner, worker)
    watch.check()
    return worker


def lost_wrapper(runner: ModelRunner) -> str:
    return vars(runner)["span_worker"].watch.check()


def lost_wrapper_in(worker: Any) -> str:
    """Called in each worker, on the engine's behalf."""
    return lost_wrapper(worker.model_runner)


def _prepare_inputs(
    shadowed: Original | None,
    runner: ModelRunner,
    worker: SpanWorker,
    scheduler_output: SchedulerOutput,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """The last stop before the forward pass, which must never read slots that a splice has not filled."""
    if method := worker.unfinished_wrapper(scheduler_output):
        worker.watch.lost = worker.watch.check() or f"the model runner did not call the patched {method}"
        raise RuntimeError(f"span_cache: this step cannot be computed correctly, since {worker.watch.lost}")
    prepare_inputs = shadowed or functools.partial(type(runner).prepare_inputs, runner)
    batch = prepare_inputs(scheduler_output, *args, **kwargs)
    if worker.shift_lines:
        worker.shift_lines.set_batch(batch.req_ids)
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
        if worker.drafter:
            worker.drafter.confine(filter(_is_our_row, scheduler_output.scheduled_new_reqs))
    return original(self, scheduler_output, *args, **kwargs)


def update_requests(original: Original, self: ModelRunner, scheduler_output: SchedulerOutput) -> None:
    if steps := _steps_of(scheduler_output):
        pending_saves.finish_saves(self, scheduler_output)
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
