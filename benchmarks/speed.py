"""Time to first token and throughput, stock and patched side by side on one engine, against their targets.

python -m benchmarks.speed [--model M] [--repeats 3] [--seed 100] [latency] [gaps] [throughput]

The prompts are those of the generated sets, whose answers `benchmarks.answers` counts.
"""

import argparse
import ctypes
import itertools
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from vllm_patches.bench import modes, sets
from vllm_patches.bench.data import Example
from vllm_patches.bench.engine import Engine
from vllm_patches.bench.modes import DEFAULT, Mode
from vllm_patches.bench.samples import MODEL, REVISION

missed: list[str] = []
# Each round times this many warm requests, beside one on stock and one from an empty cache.
WARM_PER_ROUND = 3
MOST_OVER_A_PREFIX_HIT: dict[Mode, float] = {DEFAULT: 1.15, 32: 1.1}


def show(label: str, seconds: float, against: float, target: float = 0) -> None:
    ratio = against / seconds
    verdict = f"  target {target:.3g}x, {'met' if ratio >= target else 'MISSED'}" if target else ""
    if ratio < target:
        missed.append(label)
    print(f"  {label:44}{seconds:8.3f} s {ratio:6.2f}x{verdict}", flush=True)


def latency(
    engine: Engine, name: str, targets: dict[Mode, tuple[float, float]], repeats: int, seed: int
) -> None:
    """`targets` gives each mode its targets, cold and warm. Cold is timed only where it has one."""
    examples, seconds = sets.generate(name, WARM_PER_ROUND * repeats, seed, 8, 500), defaultdict(list)
    for start in range(0, len(examples), WARM_PER_ROUND):
        some = examples[start : start + WARM_PER_ROUND]
        prompt = engine.prompt(some[0])
        with engine.stock():
            engine.forget()
            seconds[None, "cold"].append(engine.run([prompt])[1])
        for mode in (mode for mode, (cold, _) in targets.items() if cold):
            engine.forget()
            seconds[mode, "cold"].append(engine.run([engine.prompt(some[0], "Read this.\n")], mode)[1])
        store(engine, some)
        for example, mode in itertools.product(some, targets):
            warm = engine.prompt(example)
            (output,), took = engine.run([warm], mode)
            seconds[mode, "warm"].append(took)
            with engine.stock():
                seconds[mode, "floor"].append(
                    engine.floor(prompt, len(warm.token_ids) - output.num_cached_tokens)
                )
    median = {key: statistics.median(values) for key, values in seconds.items()}
    stock = median[None, "cold"]
    print(f"{name}, 8 documents of 500 tokens, {len(prompt.token_ids)} in all: median time to first token")
    show("stock, full prefill", stock, stock)
    for mode, (cold, warm_target) in targets.items():
        if cold:
            show(f"{modes.name(mode)}, cold", median[mode, "cold"], stock, cold)
        show(f"{modes.name(mode)}, warm", median[mode, "warm"], stock, warm_target)
        show("  a stock prefix hit that leaves as many tokens", median[mode, "floor"], stock)
    for mode in targets.keys() & MOST_OVER_A_PREFIX_HIT:
        label = f"{modes.name(mode)}, warm, against that prefix hit"
        show(label, median[mode, "warm"], median[mode, "floor"], 1 / MOST_OVER_A_PREFIX_HIT[mode])


def store(engine: Engine, examples: Sequence[Example]) -> None:
    """Their documents, behind other text than theirs, so that no timed prompt is a prefix hit."""
    documents = tuple(dict.fromkeys(text for example in examples for text in example.documents))
    engine.run([engine.prompt(replace(examples[0], documents=documents), "Keep this.\n")], 0)


def throughput(engine: Engine, seed: int) -> None:
    prompts = [engine.prompt(example) for example in sets.generate("look-alike", 64, seed, 6, 300)]
    seconds = {}
    for gap in (32, DEFAULT, None):
        with engine.mode(gap):
            engine.forget()
            started = time.perf_counter()
            for start in range(0, len(prompts), 8):
                engine.run(prompts[start : start + 8], gap, max_tokens=8, ignore_eos=True)
            seconds[modes.name(gap)] = time.perf_counter() - started
    print("64 requests, 8 at a time, each with 6 of 10 documents of 300 tokens and 8 tokens out, from cold")
    show("stock, with prefix caching", seconds["stock"], seconds["stock"])
    show("the default policy", seconds[modes.name(DEFAULT)], seconds["stock"])
    show("gap 32", seconds["gap 32"], seconds["stock"], 3)


def main() -> int:
    parts = ["latency", "gaps", "throughput"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {parts} (default: all)")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seed", type=int, default=100)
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
    store(engine, sets.generate("look-alike", 1, arguments.seed, 8, 500))
    chosen, options = arguments.parts or parts, (arguments.repeats, arguments.seed)
    if "latency" in chosen:
        latency(engine, "look-alike", {DEFAULT: (1.15, 9)}, *options)
        latency(engine, "question-first", {DEFAULT: (0, 5)}, *options)
    if "gaps" in chosen:
        latency(engine, "look-alike", {32: (1.1, 8.5), 16: (0, 0), 0: (0, 25)}, *options)
    if "throughput" in chosen:
        throughput(engine, arguments.seed)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
