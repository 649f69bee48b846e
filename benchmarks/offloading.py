"""A real server with a corpus ten times its pool and the rest in RAM, beside stock with the same offloading.

python -m benchmarks.offloading [--model M] [--document-tokens 500] [--requests 10] [--stock-requests 3]
"""

import argparse
import math
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import httpx

from tests.spans.helpers import Case, Doc
from tests.spans.server import Server, serve
from vllm_patches.bench.samples import MODEL, REVISION

DOCUMENTS_PER_PROMPT, CORPUS_TO_POOL, BLOCK = 8, 10, 16
MIN_HIT_RATE, MIN_SPEEDUP = 0.95, 5
# Keep freed memory, as the tcmalloc that vLLM advises on CPUs would.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}
rng = random.Random(0)


def text(length: int) -> list[int]:
    return [rng.randrange(10, 500) for _ in range(length)]


def first_token(server: Server, case: Case, **extra: int) -> float:
    body = {"prompt": case.tokens, "max_tokens": 1, "vllm_xargs": case.markers | extra if case.spans else {}}
    started = time.perf_counter()
    httpx.post(f"{server.url}/v1/completions", json=body, timeout=600).raise_for_status()
    return time.perf_counter() - started


def counts(server: Server) -> list[float]:
    by_tier = [server.metric("span_cache_tier_hits_total", tier=tier) for tier in ("gpu", "ram")]
    names = ("misses", "recomputed_tokens", "fallbacks")
    return [*by_tier, *(server.metric(f"span_cache_{name}_total") for name in names)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--document-tokens", type=int, default=500)
    parser.add_argument("--requests", type=int, default=10, help="for each policy")
    parser.add_argument("--stock-requests", type=int, default=3)
    parser.add_argument("--ram", type=float, default=4.5, help="GiB, for --kv-offloading-size")
    arguments = parser.parse_args()
    length = arguments.document_tokens
    # The pool holds one prompt with the stored spans that it needs, and the anchor.
    prompt_blocks = math.ceil((DOCUMENTS_PER_PROMPT * length + 64) / BLOCK)
    num_blocks = prompt_blocks + DOCUMENTS_PER_PROMPT * (math.ceil(length / BLOCK) + 1) + 12
    corpus = [Doc(text(length)) for _ in range(math.ceil(CORPUS_TO_POOL * num_blocks * BLOCK / length))]
    options = [f"--block-size={BLOCK}", f"--num-gpu-blocks-override={num_blocks}"]
    options += [f"--max-model-len={prompt_blocks * BLOCK}", f"--kv-offloading-size={arguments.ram}"]
    options += [f"--revision={REVISION}"] if arguments.model == MODEL else []
    intro = text(23)

    def prompt(documents: list[Doc] | None = None) -> Case:
        return Case.of(intro, *documents or rng.sample(corpus, DOCUMENTS_PER_PROMPT), text(29))

    print(f"{arguments.model}: {len(corpus)} documents of {length} tokens, a pool of {num_blocks * BLOCK}")
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        with serve(arguments.model, Path(folder) / "spans.log", *options, **ALLOCATOR) as server:
            for start in range(0, len(corpus), DOCUMENTS_PER_PROMPT):
                first_token(server, prompt(corpus[start : start + DOCUMENTS_PER_PROMPT]), gap_length=0)
            for name, extra in (("the default policy", {}), ("gap 32", {"gap_length": 32})):
                before = counts(server)
                seconds = [first_token(server, prompt(), **extra) for _ in range(arguments.requests)]
                found = [new - old for new, old in zip(counts(server), before, strict=True)]
                results[name] = (statistics.median(seconds), found)
        without_spans = {"VLLM_PATCHES_SPAN_CACHE": "0", **ALLOCATOR}
        with serve(arguments.model, Path(folder) / "stock.log", *options, **without_spans) as server:
            seconds = []
            # The first warms the server up. Each finds its first document cached, as it might in long use.
            for _ in range(1 + arguments.stock_requests):
                tokens = prompt().tokens
                first_token(server, Case(tokens[: len(intro) + length], []))
                seconds.append(first_token(server, Case(tokens, [])))
    stock, is_met = statistics.median(seconds[1:]), True
    print(f"  {'stock':20}{stock:8.3f} s to the first token (median)")
    for name, (median, (in_pool, in_ram, missed, recomputed, exact)) in results.items():
        hit_rate = (in_pool + in_ram) / (DOCUMENTS_PER_PROMPT * arguments.requests)
        is_met &= hit_rate >= MIN_HIT_RATE and stock / median >= MIN_SPEEDUP
        print(
            f"  {name:20}{median:8.3f} s {stock / median:6.2f}x, {hit_rate:.1%} of spans hit: "
            f"{in_pool:.0f} in the pool, {in_ram:.0f} in RAM, {missed:.0f} missed; "
            f"{recomputed / arguments.requests:.0f} tokens recomputed in each, and {exact:.0f} ran exactly"
        )
    print(f"targets {MIN_HIT_RATE:.0%} and {MIN_SPEEDUP}x: {'met' if is_met else 'MISSED'}")
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
