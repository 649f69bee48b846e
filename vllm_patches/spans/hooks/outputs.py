"""Objects of vLLM's types that the span cache makes itself. What vLLM has made is never changed."""

import copy
import dataclasses
import functools
from collections.abc import Container

from vllm_patches.spans import interfaces
from vllm_patches.spans.messages import Blocks


@functools.cache
def prefill_only() -> interfaces.SamplingParams:
    """The cheapest sampling parameters, for rows whose sample nobody reads."""
    from vllm.sampling_params import SamplingParams

    return SamplingParams(temperature=0, max_tokens=1)


def unqueued_request(request_id: str, token_ids: list[int]) -> interfaces.Request:
    from vllm.v1.request import Request

    return Request(request_id, token_ids, prefill_only(), None)


def without(output: interfaces.SchedulerOutput, ids: Container[str]) -> interfaces.SchedulerOutput:
    """A copy of a SchedulerOutput in which these requests are not scheduled."""
    cached = output.scheduled_cached_reqs
    keep = [index for index, request_id in enumerate(cached.req_ids) if request_id not in ids]
    columns = {field.name: getattr(cached, field.name) for field in dataclasses.fields(cached)}
    kept = {
        name: [rows[i] for i in keep] for name, rows in columns.items() if rows and isinstance(rows, list)
    }
    result = copy.copy(output)
    result.scheduled_cached_reqs = dataclasses.replace(cached, **kept)
    result.scheduled_new_reqs = [new for new in output.scheduled_new_reqs if new.req_id not in ids]
    result.num_scheduled_tokens = {key: n for key, n in output.num_scheduled_tokens.items() if key not in ids}
    result.total_num_scheduled_tokens = sum(result.num_scheduled_tokens.values())
    return result


def new_request(
    row_id: str, tokens: list[int], block_ids: Blocks = (), **more: object
) -> interfaces.NewRequestData:
    """For the workers, a request that the scheduler does not know."""
    from vllm.v1.core.sched.output import NewRequestData

    fields = {"sampling_params": prefill_only(), "num_computed_tokens": 0, "lora_request": None} | more
    return NewRequestData(
        req_id=row_id,
        prompt_token_ids=tokens,
        prefill_token_ids=tokens,
        mm_features=[],
        pooling_params=None,
        block_ids=block_ids,
        **fields,
    )
