"""What discovery costs in time and memory, and that traffic which never repeats keeps stock vLLM's output.

python -m benchmarks.discovery [time] [memory] [output]

Times are the process's own CPU time. Only `output` starts an engine.
"""

import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import psutil

from tests.spans.features.discovery.traffic import GRANITE, Traffic, joined, prose, question
from vllm_patches.spans.features.discovery import history

MOST_MILLISECONDS = 1.0
MILLION = 1_000_000
# The most runs that a prompt can have. It has to be linear, but is not held to the time.
WORST = "50-token pieces, shuffled"


def milliseconds(to: Traffic, prompts: Iterable[list[int]]) -> list[float]:
    """For each 1,000 tokens of each prompt."""
    result = []
    for tokens in prompts:
        started = time.process_time()
        to.spans(tokens)
        result.append((time.process_time() - started) * MILLION / len(tokens))
    return result


def noise(generator: np.random.Generator, length: int) -> list[int]:
    return generator.integers(0, 50_000, length).tolist()


def shuffled(generator: np.random.Generator, length: int, piece: int) -> Iterator[list[int]]:
    pieces = generator.integers(0, 50_000, (length // piece, piece))
    return (generator.permutation(pieces).ravel().tolist() for _ in range(3))


def sampled_token(to: Traffic) -> int:
    """Most tokens, repeated, make a window that the index skips. This one makes the most work."""
    for token in range(100, 200):
        if [to.spans([first, *[token] * 200, first]) for first in (1, 2)][-1]:
            return token
    raise RuntimeError("no repeated token was discovered")


def time_part() -> bool:
    to, generator = Traffic(capacity=history.CAPACITY, probe_effort=1.0), np.random.default_rng(0)
    documents, chooser = [prose(number, 400) for number in range(40)], random.Random(0)
    retrieval = [to.tokens(**joined(chooser.sample(documents, 8), question(n))) for n in range(200)]
    # The first use of each page of memory is not what is measured.
    milliseconds(to, (noise(generator, MILLION) for _ in range(9)))
    costs = {
        "never repeats, 1,000 tokens": milliseconds(to, (noise(generator, 1000) for _ in range(1000))),
        "8 of 40 documents": milliseconds(to, retrieval),
    }
    costs = {name: [statistics.mean(each)] for name, each in costs.items()}
    token = sampled_token(to)
    kinds = {
        "never repeats": lambda length: (noise(generator, length) for _ in range(3)),
        "one token repeated": lambda length: ([*noise(generator, 1), *[token] * length] for _ in range(3)),
        "500-token documents, shuffled": lambda length: shuffled(generator, length, 500),
        WORST: lambda length: shuffled(generator, length, 50),
    }
    for name, prompts in kinds.items():
        lengths = (10_000, 100_000, MILLION)
        costs[f"{name}; 10k, 100k, 1M"] = [statistics.mean(milliseconds(to, prompts(n))[1:]) for n in lengths]
    for name, each in costs.items():
        print(f"{name:50}", *(f"{cost:.2f}" for cost in each), "ms for each 1,000 tokens")
    is_linear = all(each[-1] < 3 * each[0] for each in costs.values())
    return is_linear and all(
        max(each) < MOST_MILLISECONDS for name, each in costs.items() if WORST not in name
    )


def memory_part() -> bool:
    """A tenth of the requests have documents that repeat, and the others a salt of their own."""
    to, generator = Traffic(capacity=history.CAPACITY, probe_effort=1.0), np.random.default_rng(0)
    documents, process = generator.integers(0, 50_000, (50, 200)), psutil.Process()
    start, sizes = process.memory_info().rss, []
    for number in range(1, 100_001):
        if number % 10:
            to.spans(noise(generator, 800), b"%d" % number)
        else:
            to.spans([*generator.permutation(documents)[:4].ravel().tolist(), *noise(generator, 20)])
        if number % 20_000 == 0:
            sizes.append((process.memory_info().rss - start) / 2**20)
    print("growth in resident MiB after each 20,000 requests:", *(f"{size:.1f}" for size in sizes))
    return sizes[-1] - sizes[1] < 2


def output_part() -> bool:
    from tests import tiny_models
    from tests.spans.helpers import difference
    from vllm_patches.bench.engine import Engine
    from vllm_patches.spans.features.discovery.listener import Discovery
    from vllm_patches.spans.prompt.builder import Prompt

    to = Traffic()
    bodies = (joined([prose((n, part), 200) for part in range(4)], question(n)) for n in range(100))
    prompts, seconds = [Prompt(to.tokens(**body), {}) for body in bodies], []
    sampling = {"max_tokens": 4, "logprobs": 10, "ignore_eos": True}
    find_spans = Discovery.find_spans

    def timed(*arguments: object) -> bool:
        started = time.thread_time()
        result = find_spans(*arguments)
        seconds.append(time.thread_time() - started)
        return result

    with tempfile.TemporaryDirectory() as folder:
        model = tiny_models.build("llama", Path(folder), chat=GRANITE)
        engine = Engine(model, max_model_len=2048, kv_cache_memory_bytes=256 << 20)
        with engine.stock():
            stock = engine.run(prompts, **sampling)[0]
        with engine.discovering(), mock.patch.object(Discovery, "find_spans", timed):
            ours = engine.run(prompts, **sampling)[0]
    largest = max(map(difference, stock, ours))
    cost = sum(seconds) * MILLION / sum(len(one.token_ids) for one in prompts)
    print(f"{len(seconds)} prompts that never repeat: log-probabilities differ from stock's by {largest:.1e}")
    print(f"in an engine that has just started, discovery took {cost:.2f} ms for each 1,000 tokens")
    return largest < 1e-4 and cost < MOST_MILLISECONDS


def main() -> int:
    parts = {"time": time_part, "memory": memory_part, "output": output_part}
    if not set(sys.argv[1:]) <= set(parts):
        sys.exit(__doc__)
    met = {name: parts[name]() for name in sys.argv[1:] or parts}
    print(*(f"{name}: {'met' if passed else 'MISSED'}" for name, passed in met.items()), sep="\n")
    return int(not all(met.values()))


if __name__ == "__main__":
    sys.exit(main())
