"""The model runner's side: a step's rows become requests that live for one pass, and its copies are run."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from vllm_patches.spans.planning.step import Row, Step
from vllm_patches.spans.vllm_hooks.outputs import prefill_only, without

Original = Callable[..., Any]


class Window(list[int]):
    """No tokens, as far as vLLM can see. `add_request` below writes just those that the row computes."""

    def __init__(self, start: int, tokens: Sequence[int]) -> None:
        self.start, self.tokens = start, tokens


class SpanWorker:
    def __init__(self, block_size: int) -> None:
        self.block_size = block_size
        self.splice: Callable[[Any], None] | None = None
        self.virtual_ids: list[str] = []
        self._requests: dict[str, Any] = {}

    def expand(self, output: Any) -> Any:
        """A request's last row takes its id, and so its place in the runner, even if it is a source's."""
        if self._requests:
            for request_id in (*output.finished_req_ids, *(output.preempted_req_ids or ())):
                self._requests.pop(request_id, None)
        steps: dict[str, Step] | None = getattr(output, "span_steps", None)
        if not steps:
            return output
        self._requests.update((new.req_id, new) for new in output.scheduled_new_reqs if new.req_id in steps)
        expanded = without(output, steps)
        for request_id, step in steps.items():
            request = self._requests[request_id]
            ids = [f"\0span-row-{len(self.virtual_ids) + i}" for i in range(len(step.rows) - 1)]
            self.virtual_ids += ids
            for row_id, row in zip([*ids, request_id], step.rows, strict=True):
                if step.is_last and row_id == request_id:
                    new = dataclasses.replace(
                        request, block_ids=step.block_ids, num_computed_tokens=row.start
                    )
                else:
                    new = self._virtual(request, row_id, row, step)
                expanded.scheduled_new_reqs.append(new)
                expanded.num_scheduled_tokens[row_id] = row.end - row.start
        expanded.total_num_scheduled_tokens = output.total_num_scheduled_tokens
        return expanded

    def _virtual(self, request: Any, row_id: str, row: Row, step: Step) -> Any:
        tokens = request.prefill_token_ids[row.start : row.end] if row.tokens is None else row.tokens
        return dataclasses.replace(
            request,
            req_id=row_id,
            prompt_token_ids=[],
            prefill_token_ids=Window(row.start, tokens),
            sampling_params=prefill_only(),
            block_ids=tuple(
                table[: -(-row.end // self.block_size)] for table in row.block_ids or step.block_ids
            ),
            num_computed_tokens=row.start,
        )


def attach(runner: Any, block_size: int) -> SpanWorker:
    runner.span_worker = SpanWorker(block_size)
    return runner.span_worker


def lost_wrapper(runner: Any) -> str:
    return ""


def execute_model(original: Original, self: Any, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
    if worker := getattr(self, "span_worker", None):
        while worker.virtual_ids:
            self._remove_request(worker.virtual_ids.pop())
        scheduler_output = worker.expand(scheduler_output)
    return original(self, scheduler_output, *args, **kwargs)


def update_requests(original: Original, self: Any, scheduler_output: Any) -> None:
    # After the original, which may zero the new blocks.
    original(self, scheduler_output)
    if steps := getattr(scheduler_output, "span_steps", None):
        if any(step.copies for step in steps.values()):
            self.span_worker.splice(list(steps.values()))


def add_request(
    original: Original, self: Any, req_id: str, prompt_len: int, all_token_ids: Any, *args: Any, **kwargs: Any
) -> None:
    original(self, req_id, prompt_len, all_token_ids, *args, **kwargs)
    if isinstance(all_token_ids, Window):
        index, start, tokens = self.req_id_to_index[req_id], all_token_ids.start, all_token_ids.tokens
        self.all_token_ids.stage_write(index, start, tokens)
        # One more, so that the row counts as an unfinished prefill and yields no token.
        self.prefill_len.np[index] = start + len(tokens) + 1
