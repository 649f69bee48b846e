"""What one client can cost an engine's other requests by waiting with many spans.

python -m benchmarks.engine_limits
"""

import dataclasses
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from tests import tiny_models
from tests.spans import helpers
from tests.spans.helpers import Case, doc, text
from tests.spans.offloading import RAM

NUM_TOKENS, NUM_BLOCKS = 100_000, 32_000
SETTINGS = helpers.ENVIRONMENT | {"VLLM_V1_SPANS_ROUTES": "1"}
SETTINGS |= {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}
OPTIONS = {"max_model_len": 1 << 18, "max_num_batched_tokens": 8192, "num_gpu_blocks_override": NUM_BLOCKS}
OPTIONS |= {"hf_overrides": {"max_position_embeddings": 1 << 18}}


def step(scheduler: Any) -> float:
    """The seconds that `schedule()` takes. No model runs."""
    from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT

    started = time.perf_counter()
    output = scheduler.schedule()
    seconds, names = time.perf_counter() - started, list(output.num_scheduled_tokens)
    tokens = [[] if scheduler.requests[name].is_prefill_chunk else [7] for name in names]
    result = dataclasses.replace(EMPTY_MODEL_RUNNER_OUTPUT, req_ids=names, sampled_token_ids=tokens)
    scheduler.update_from_output(output, result)
    return seconds


def waiting(llm: Any, num_spans: int, label: str) -> bool:
    from vllm.v1.request import RequestStatus

    from tests.spans.simulation import make_request

    scheduler, medians = helpers.scheduler_of(llm), []
    case = Case.of(text(0, 23), *(doc(n, NUM_TOKENS // num_spans) for n in range(num_spans)), text(1, 9))
    pool = scheduler.kv_cache_manager.block_pool
    held = pool.get_new_blocks(pool.get_num_free_blocks() - 4000)
    scheduler.add_request(make_request(f"running {num_spans}", text(2, 20), None, 1000))
    for markers in (None, case.markers):
        request = make_request(f"waiting {num_spans} {bool(markers)}", case.tokens, markers)
        scheduler.add_request(request)
        medians.append(statistics.median(step(scheduler) for _ in range(40)))
        if request.num_computed_tokens or bool(markers) != (
            request.request_id in scheduler.span_cache.states
        ):
            raise RuntimeError("the request did not wait, or its spans were not taken up")
        scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)
    scheduler.finish_requests(f"running {num_spans}", RequestStatus.FINISHED_ABORTED)
    pool.free_blocks(held)
    plain, marked = (1e3 * one for one in medians)
    print(f"{num_spans} spans wait{label}: {marked:.2f} ms a step, and {plain:.2f} ms unmarked")
    return marked < 2 * plain


def main() -> int:
    with helpers.environment(**SETTINGS), tempfile.TemporaryDirectory() as folder:
        model = tiny_models.build("llama", Path(folder), False)
        with helpers.engine(model, **OPTIONS) as llm:
            met = {"a step under twice the unmarked cost": waiting(llm, 1000, "")}
        with helpers.engine(model, **OPTIONS, **RAM) as llm:
            met["the same with offloading"] = waiting(llm, 4000, ", with offloading")
    print(*(f"{target}: {'met' if passed else 'MISSED'}" for target, passed in met.items()), sep="\n")
    return int(not all(met.values()))


if __name__ == "__main__":
    sys.exit(main())
