"""What the patch costs traffic without spans, and how scheduling grows with the spans of a request.

python -m benchmarks.overhead
"""

import dataclasses
import pickle
import statistics
import sys
import time
from collections import defaultdict
from typing import Any

from tests.spans.helpers import Case, doc, text
from vllm_patches.bench.engine import Engine
from vllm_patches.bench.samples import MODEL, REVISION
from vllm_patches.bench.scores import estimate
from vllm_patches.core.watch import WrapperWatch
from vllm_patches.spans.hooks.engine.adapters import block_sizes_of
from vllm_patches.spans.hooks.worker.runner import SpanWorker
from vllm_patches.spans.kv.moves import moves
from vllm_patches.spans.prompt.builder import Prompt

SPAN, GAP = 100, 32


def end_to_end(engine: Engine, pairs: int = 60) -> bool:
    prompts = [Prompt(text(n, 24), {}) for n in range(8)]
    seconds = defaultdict(list)
    for pair in range(pairs):
        for gap in (None, GAP) if pair % 2 else (GAP, None):
            with engine.mode(gap):
                engine.run(prompts[:1])
                seconds[gap].append(engine.run(prompts, max_tokens=3, ignore_eos=True)[1])
    mean, low, high = (100 * (value - 1) for value in estimate(seconds[GAP], per=seconds[None]))
    print(f"no spans, {pairs} pairs of batches: {mean:+.2f}% time (95%: {low:+.2f} to {high:+.2f})")
    return mean < 1


def drive(scheduler: Any, requests: list[Any]) -> tuple[float, int, int]:
    """With no model: seconds in the scheduler and the workers' bookkeeping, steps, and bytes sent."""
    from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT

    worker, steps, sent = SpanWorker(block_sizes_of(scheduler), WrapperWatch("span_cache", [], [])), 0, 0
    started = time.perf_counter()
    for request in requests:
        scheduler.add_request(request)
    while scheduler.has_unfinished_requests():
        output = scheduler.schedule()
        if planned := getattr(output, "span_steps", None):
            sent += len(pickle.dumps(planned))
            worker.virtual_requests.take_ids()
            worker.expand(output)
            list(moves(list(planned.values()), scheduler.block_size))
        names = list(output.num_scheduled_tokens)
        tokens = [[] if scheduler.requests[name].is_prefill_chunk else [7] for name in names]
        result = dataclasses.replace(EMPTY_MODEL_RUNNER_OUTPUT, req_ids=names, sampled_token_ids=tokens)
        scheduler.update_from_output(output, result)
        steps += 1
    return time.perf_counter() - started, steps, sent


def scheduling(engine: Engine) -> bool:
    from tests.spans.simulation import make_request, make_scheduler

    config, pool = engine.scheduler.vllm_config, engine.scheduler.kv_cache_config
    config.model_config.max_model_len = 1 << 17
    limits = {"max_num_seqs": 256, "max_num_batched_tokens": 8192}
    seconds = defaultdict(list)
    for _ in range(15):
        for gap in (None, GAP):
            with engine.mode(gap):
                scheduler = make_scheduler(config, pool, 5000, spans=gap is not None, **limits)
                took, steps, _ = drive(
                    scheduler, [make_request(str(n), text(n, 20), None, 100) for n in range(256)]
                )
                seconds[gap].append(took / steps / 256 * 1e6)
    stock, patched = (statistics.median(seconds[gap]) for gap in (None, GAP))
    print(f"no spans, the scheduler alone: {stock:.1f} us a request and step stock, {patched:.1f} patched")

    per_span = {}
    for count in (10, 100, 1000):
        scheduler, runs = make_scheduler(config, pool, 60_000, **limits), []
        for run in range(6):
            case = Case.of(text(run, 23), *(doc(n, SPAN) for n in range(count)), text(run, 9))
            runs.append(
                drive(scheduler, [make_request(str(run), case.tokens, case.markers | {"gap_length": GAP})])
            )
        took, steps, sent = statistics.median_low(runs[1:])
        per_span[count] = took / count
        print(
            f"{count:4} stored spans of {SPAN}: {took * 1e3:6.1f} ms, {took / count * 1e6:4.0f} us a span, "
            f"{steps} steps, {sent / count:.0f} bytes a span to the workers (cold: {runs[0][0] * 1e3:.1f} ms)"
        )
    return per_span[1000] < 2 * per_span[10]


def main() -> int:
    engine = Engine(MODEL, revision=REVISION, block_size=16)
    met = {
        "within 1% of stock": end_to_end(engine),
        "under twice the cost a span at 1,000": scheduling(engine),
    }
    print(*(f"{target}: {'met' if passed else 'MISSED'}" for target, passed in met.items()), sep="\n")
    return int(not all(met.values()))


if __name__ == "__main__":
    sys.exit(main())
