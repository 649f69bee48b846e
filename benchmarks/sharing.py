"""Shared blocks beside copies: 32 requests that each draw 8 of 16 documents.

python -m benchmarks.sharing [--length 1000] [--layers 2] [--repeats 3] [blocks] [latency] [throughput]

`blocks` runs vLLM's real scheduler with no model. `throughput` uses only the model's first layers, since with
all of them stock vLLM would take too long on a small CPU.
"""

import argparse
import contextlib
import ctypes
import os
import random
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from vllm_patches.bench import modes
from vllm_patches.bench.engine import Engine
from vllm_patches.bench.samples import MODEL, REVISION
from vllm_patches.spans.prompt.builder import Prompt

REQUESTS, DRAWN, DOCUMENTS, BLOCK = 32, 8, 16, 16
POLICIES: dict[str, modes.Mode] = {"gap 32": 32, "default": modes.DEFAULT}
_random = random.Random(0)


def text(length: int) -> list[int]:
    return [_random.randrange(1000, 30000) for _ in range(length)]


def prompt_of(documents: Sequence[list[int]], intro: list[int]) -> Prompt:
    """The documents in a new order, and a new question of 29 tokens."""
    tokens, starts = list(intro), []
    for document in _random.sample(documents, len(documents)):
        starts.append(len(tokens))
        tokens += document
    return Prompt(tokens + text(29), {"span_starts": starts, "cross_span_starts": [len(tokens)]})


def small_pool(length: int, answer: int) -> int:
    """The blocks of the documents, their anchor, and four whole requests."""
    return DOCUMENTS * (length // BLOCK + 1) + 10 + 4 * ((DRAWN * length + 52 + answer) // BLOCK + 1)


def occupancy(
    configs: Any, policy: str, shares: bool, length: int, blocks: int, seed: int = 0
) -> tuple[int, int, int]:
    """The most blocks in use, the most requests that decode at once, and the preemptions."""
    from tests.spans import helpers, traffic
    from tests.spans.features.sharing.simulation import share

    rng, documents = random.Random(seed), [helpers.doc(n, length) for n in range(DOCUMENTS)]
    cases = [
        helpers.Case.of(traffic.SYSTEM, *rng.sample(documents, DRAWN), helpers.text(n, 29))
        for n in range(REQUESTS)
    ]
    used, decoding = [], []

    class Measured(traffic.Traffic):
        def _step(self) -> None:
            super()._step()
            used.append(blocks - self.scheduler.kv_cache_manager.block_pool.get_num_free_blocks())
            decoding.append(sum(one.num_output_tokens > 0 for one in self.scheduler.running))

    run = Measured(configs, policy, blocks)
    if shares:
        share(run.scheduler)
    counts = run.send(cases, REQUESTS, lambda: 64)
    return max(used), max(decoding), counts["preempted with spans"]


def blocks(configs: Any, length: int) -> dict[str, bool]:
    met, small = {}, small_pool(length, 64)
    print(f"Blocks in use with room for all; then requests that decode at once in a pool of {small}")
    for policy in POLICIES:
        copied, shared = (occupancy(configs, policy, shares, length, 20 * small) for shares in (False, True))
        few, many = (occupancy(configs, policy, shares, length, small) for shares in (False, True))
        print(f"  {policy}: copying {copied[0]}, sharing {shared[0]} ({shared[0] / copied[0]:.2f});", end=" ")
        print(f"copying {few[1]}, sharing {many[1]}, with {few[2]} and {many[2]} preemptions")
        met[f"all decode at once, {policy}"] = copied[1] == shared[1] == REQUESTS
        if policy == "gap 32":
            met |= {"blocks": shared[0] <= copied[0] / 4, "decoding at once": many[1] >= 16}
    return met


@contextlib.contextmanager
def sharing(engine: Engine, is_on: bool) -> Iterator[None]:
    listener = engine.scheduler.span_cache.features["sharing"]
    if (rule := listener.placement) is None:
        raise RuntimeError("this engine does not share blocks")
    listener.placement = rule if is_on else None
    try:
        yield
    finally:
        listener.placement = rule


def store(engine: Engine, documents: Sequence[list[int]]) -> None:
    engine.forget()
    for document in documents:
        engine.run([prompt_of([document], text(23))], 0)


def latency(engine: Engine, length: int, repeats: int) -> dict[str, bool]:
    documents, met = [text(length) for _ in range(DRAWN)], {}
    store(engine, documents)
    print(f"{DRAWN} stored spans of {length} tokens: median time to first token")
    for name, policy in POLICIES.items():
        seconds = defaultdict(list)
        for shares in [False, True] * (repeats + 1):
            with sharing(engine, shares), engine.mode(policy):
                (output,), took = engine.run([prompt_of(documents, text(23))], policy)
            if output.num_cached_tokens < DRAWN * length / 2:
                raise RuntimeError(f"only {output.num_cached_tokens} tokens were reused")
            seconds[shares].append(took)
        copied, shared = (statistics.median(seconds[shares][1:]) for shares in (False, True))
        print(f"  {name}: copying {copied:.3f} s, sharing {shared:.3f} s ({shared / copied:.2f})", flush=True)
        met[f"first token, {name}"] = shared <= 1.1 * copied
    return met


def throughput(engine: Engine, length: int, answer: int) -> None:
    rng, documents, intro = random.Random(0), [text(length) for _ in range(DOCUMENTS)], text(23)
    prompts = [prompt_of(rng.sample(documents, DRAWN), intro) for _ in range(REQUESTS)]
    print(f"{REQUESTS} requests at once, from cold, with {answer} tokens out: requests a second")
    runs: list[tuple[str, modes.Mode, bool]] = [("stock", None, False)]
    for name, policy in POLICIES.items():
        runs += [(f"{name}, copying", policy, False), (f"{name}, sharing", policy, True)]
    for label, mode, shares in runs:
        with sharing(engine, shares), engine.mode(mode):
            engine.forget()
            _, took = engine.run(prompts, mode, max_tokens=answer, ignore_eos=True)
        print(f"  {label:20}{REQUESTS / took:8.2f}", flush=True)


def _first_layers(count: int, folder: str) -> str:
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, revision=REVISION, num_hidden_layers=count
    )
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MODEL, revision=REVISION).save_pretrained(folder)
    return folder


def _start(model: str, num_blocks: int, length: int, **options: Any) -> Engine:
    sizes = {
        "block_size": BLOCK,
        "num_gpu_blocks_override": num_blocks + 1,
        "max_model_len": DRAWN * length + 128,
    }
    engine = Engine(model, **sizes, **options)
    # Touch the pool, or whichever side came first to a page would pay for it.
    engine.llm.collective_rpc(
        lambda worker: [cache.zero_() is None for cache in worker.model_runner.kv_caches]
    )
    return engine


def main() -> int:
    parts = ["blocks", "latency", "throughput"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {parts} (default: all)")
    for name, default in {"length": 1000, "layers": 2, "repeats": 3, "answer": 16}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    if not set(arguments.parts) <= set(parts):
        parser.error(f"the parts are {', '.join(parts)}")
    chosen, length, met = arguments.parts or parts, arguments.length, {}
    os.environ["VLLM_V1_SPANS_SHARE"] = "1"
    # Keep freed memory, as `benchmarks.speed` does.
    for option, value in ((-4, 0), (-1, 2**31 - 1)):
        ctypes.CDLL(None).mallopt(option, value)
    num_blocks = small_pool(length, arguments.answer)
    if {"blocks", "latency"} & set(chosen):
        engine = _start(MODEL, num_blocks // 2 + 64, length, revision=REVISION)
        print(f"{MODEL}, {engine.dtype}, {engine.device}")
        if "blocks" in chosen:
            met |= blocks((engine.scheduler.vllm_config, engine.scheduler.kv_cache_config), length)
        if "latency" in chosen:
            met |= latency(engine, length, arguments.repeats)
        engine.close()
    if "throughput" in chosen:
        with tempfile.TemporaryDirectory() as folder:
            engine = _start(_first_layers(arguments.layers, folder), num_blocks, length)
            print(f"Its first {arguments.layers} layers, in a pool of {num_blocks} blocks")
            throughput(engine, length, arguments.answer)
    missed = [target for target, passed in met.items() if not passed]
    print(f"MISSED: {', '.join(missed)}" if missed else "Every target is met.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
