"""Time to first token and throughput, stock and patched side by side on one engine, against their targets.

python -m benchmarks.speed [--model M] [--repeats 3] [latency] [long] [throughput]
"""

import argparse
import ctypes
import random
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Sequence

from vllm_patches.bench import modes
from vllm_patches.bench.engine import Engine
from vllm_patches.bench.samples import MODEL, REVISION
from vllm_patches.spans.prompt.builder import Prompt

rng = random.Random(0)
missed: list[str] = []
DEFAULT = modes.policy("query_aware")


def text(length: int) -> list[int]:
    return [rng.randrange(1000, 30000) for _ in range(length)]


def prompt_of(documents: Sequence[list[int]], intro: list[int]) -> Prompt:
    """The documents in a new order, and a new question of 29 tokens."""
    tokens, starts = list(intro), []
    for document in rng.sample(documents, len(documents)):
        starts.append(len(tokens))
        tokens += document
    return Prompt(tokens + text(29), {"span_starts": starts, "cross_span_starts": [len(tokens)]})


def show(label: str, seconds: float, against: float, target: float = 0) -> None:
    ratio = against / seconds
    verdict = f"  target {target:.3g}x, {'met' if ratio >= target else 'MISSED'}" if target else ""
    if ratio < target:
        missed.append(label)
    print(f"  {label:44}{seconds:8.3f} s {ratio:6.2f}x{verdict}", flush=True)


def latency(
    engine: Engine,
    spans: int,
    gaps: dict[int, float],
    repeats: int,
    cold_target: float,
    default_targets: tuple[float, ...] = (),
) -> None:
    """`gaps` gives each gap its target. Every timed prompt has a new intro, so none is a prefix hit.

    `default_targets` are those of the default policy, cold and warm.
    """
    documents, seconds = [text(500) for _ in range(spans)], defaultdict(list)
    new_tokens = 23 + 32 * spans + 29
    for _ in range(repeats):
        engine.forget()
        seconds["cold"].append(engine.run([prompt_of(documents, text(23))], 32)[1])
        if default_targets:
            engine.forget()
            seconds["cold default"].append(engine.run([prompt_of(documents, text(23))], DEFAULT)[1])
        with engine.stock():
            prompt = prompt_of(documents, text(23))
            seconds["stock"].append(engine.run([prompt])[1])
        for _ in range(3):
            for gap in gaps:
                (output,), took = engine.run([prompt_of(documents, text(23))], gap)
                if output.num_cached_tokens != spans * (500 - gap):
                    raise RuntimeError(f"{output.num_cached_tokens} tokens were reused at gap {gap}")
                seconds[gap].append(took)
            (output,), took = engine.run([prompt_of(documents, text(23))], DEFAULT)
            if not 0.8 * 500 * spans < output.num_cached_tokens < 500 * spans:
                raise RuntimeError(f"{output.num_cached_tokens} tokens were reused by the default policy")
            seconds["default"].append(took)
            with engine.stock():
                seconds["floor"].append(engine.floor(prompt, new_tokens))
    median = {key: statistics.median(values) for key, values in seconds.items()}
    print(f"{spans} spans of 500 tokens, {len(prompt.token_ids)} in all: median time to first token")
    show("stock, full prefill", median["stock"], median["stock"])
    if default_targets:
        show("cold, the default policy", median["cold default"], median["stock"], default_targets[0])
    show(
        "warm, the default policy",
        median["default"],
        median["stock"],
        default_targets[1] if default_targets else 0,
    )
    show("cold, gap 32", median["cold"], median["stock"], cold_target)
    for gap, target in gaps.items():
        show(f"warm, gap {gap}", median[gap], median["stock"], target)
    show(f"floor: a stock prefix hit, {new_tokens} new tokens", median["floor"], median["stock"])
    show("warm, gap 32, against the floor", median[32], median["floor"], 1 / 1.1)


def throughput(engine: Engine) -> None:
    documents, intro = [text(300) for _ in range(30)], text(23)
    prompts = [prompt_of(rng.sample(documents, 6), intro) for _ in range(64)]
    seconds = {}
    for gap in (32, DEFAULT, None):
        with engine.mode(gap):
            engine.forget()
            started = time.perf_counter()
            for start in range(0, len(prompts), 8):
                engine.run(prompts[start : start + 8], gap, max_tokens=8, ignore_eos=True)
            seconds[modes.name(gap)] = time.perf_counter() - started
    print("64 requests, 8 at a time, each with 6 of 30 documents of 300 tokens and 8 tokens out, from cold")
    show("stock, with prefix caching", seconds["stock"], seconds["stock"])
    show("the default policy", seconds[modes.name(DEFAULT)], seconds["stock"])
    show("gap 32", seconds["gap 32"], seconds["stock"], 3)


def main() -> int:
    parts = ["latency", "long", "throughput"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {parts} (default: all)")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if not set(arguments.parts) <= set(parts):
        parser.error(f"the parts are {', '.join(parts)}")
    # Keep freed memory, as the tcmalloc that vLLM advises on CPUs would. Otherwise both sides spend seconds
    # on page faults, more or fewer by what ran just before. These are M_MMAP_MAX and M_TRIM_THRESHOLD.
    for option, value in ((-4, 0), (-1, 2**31 - 1)):
        ctypes.CDLL(None).mallopt(option, value)
    revision = REVISION if arguments.model == MODEL else None
    engine = Engine(arguments.model, revision=revision, max_model_len=8192, kv_cache_memory_bytes=4 << 30)
    print(f"{arguments.model}, {engine.dtype}, {engine.device}")
    # Touch the pool and a full step's memory, or whichever side came first to a page would pay for it.
    engine.llm.collective_rpc(
        lambda worker: [cache.zero_() is None for cache in worker.model_runner.kv_caches]
    )
    engine.run([prompt_of([text(500) for _ in range(8)], text(23))], 32)
    chosen = arguments.parts or parts
    if "latency" in chosen:
        latency(
            engine, 8, {32: 8.5, 16: 0, 0: 25}, arguments.repeats, cold_target=1.1, default_targets=(1.0, 7)
        )
    if "long" in chosen:
        latency(engine, 15, {32: 10}, min(arguments.repeats, 2), cold_target=0)
    if "throughput" in chosen:
        throughput(engine)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
