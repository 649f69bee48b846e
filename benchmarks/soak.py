"""Mixed requests from many clients, to a tiny model whose pool is small. One in ten is aborted.

python -m benchmarks.soak [--requests 2000] [--clients 32]
"""

import argparse
import asyncio
import random
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx
import openai
import psutil

from tests.spans.helpers import Case, doc, text
from tests.spans.server import SMALL_POOL, Server, serve

TOLERANCE = 1e-3
MEMORY_GROWTH_MIB = 32
Answer = list[dict[str, float]]


@dataclass
class Result:
    finished: int = 0
    aborted: int = 0
    preemptions: float = 0
    span_hits: float = 0
    probed_tokens: float = 0
    largest_difference: float = 0
    memory_mib: list[int] = field(default_factory=list)
    alive: bool = False
    every_block_returned: bool = False


def make_request(seed: int) -> dict[str, Any]:
    rng = random.Random(seed)
    documents = [doc(n, 20 + 4 * n) for n in rng.sample(range(24), rng.randint(1, 4))]
    case = Case.of(text(rng.randrange(3), rng.choice([0, 7, 40])), *documents, text(seed, rng.randint(1, 9)))
    body: dict[str, Any] = {"ignore_eos": True, "return_tokens_as_token_ids": True}
    kind = rng.choice(["spans"] * 6 + ["salted", "plain", "plain", "exact"])
    if kind != "plain":
        body["vllm_xargs"] = case.markers | {"gap_length": rng.choice([0, 4, 32])}
        if seed % 2:
            # The default policy, which probes.
            del body["vllm_xargs"]["gap_length"]
    body |= {"salted": {"cache_salt": "tenant"}, "exact": {"prompt_logprobs": 0}}.get(kind, {})
    return {"prompt": case.tokens, "max_tokens": rng.choice([2, 4, 8, 24]), "extra_body": body}


async def ask(client: openai.AsyncOpenAI, seed: int) -> Answer:
    response = await client.completions.create(model="model", temperature=0, logprobs=5, **make_request(seed))
    return response.choices[0].logprobs.top_logprobs


def distance(one: Answer, other: Answer) -> float:
    largest = 0.0
    for a, b in zip(one, other, strict=True):
        best = [max(step, key=step.__getitem__) for step in (a, b)]
        largest = max(
            largest, *(abs(a.get(token, 1e9) - b.get(token, -1e9)) for token in {*a.keys() & b.keys(), *best})
        )
        if best[0] != best[1]:
            # A tie, if the check above passed. The two go their own ways from here.
            break
    return largest


async def soak(server: Server, requests: int, clients: int) -> Result:
    result, answers = Result(), {}
    client = openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, timeout=300)
    rng = random.Random(0)
    # Four in five repeat an earlier request, under other company and another state of the cache.
    work = iter(enumerate([rng.randrange(requests // 5) for _ in range(requests)]))
    root = psutil.Process(server.process.pid)

    async def run_client() -> None:
        for number, seed in work:
            if number % (requests // 4) == 0:
                result.memory_mib.append(_memory(root))
            if number % 10 == 9:
                await _abort(client, seed, after=rng.choice([0.01, 0.1, 1.0, 3.0]))
                result.aborted += 1
            else:
                answer = await ask(client, seed)
                answers.setdefault(seed, []).append(answer)
                result.finished += 1

    before = server.metric("num_preemptions_total"), server.metric("span_cache_hits_total")
    await asyncio.gather(*(run_client() for _ in range(clients)))
    result.memory_mib.append(_memory(root))
    await asyncio.sleep(1)
    result.every_block_returned = server.reset()
    result.preemptions = server.metric("num_preemptions_total") - before[0]
    result.span_hits = server.metric("span_cache_hits_total") - before[1]
    result.probed_tokens = server.metric("span_cache_probed_tokens_total")
    for seed, under_load in answers.items():
        result.every_block_returned &= server.reset()
        alone = await ask(client, seed)
        result.largest_difference = max(
            result.largest_difference, *(distance(alone, one) for one in under_load)
        )
    result.alive = httpx.get(f"{server.url}/health").is_success
    await client.close()
    return result


async def _abort(client: openai.AsyncOpenAI, seed: int, after: float) -> None:
    """Hang up, on a request that is too long to have finished."""
    request = make_request(seed) | {"max_tokens": 250}
    task = asyncio.ensure_future(client.completions.create(model="model", **request))
    await asyncio.sleep(after)
    task.cancel()
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()


def _memory(root: psutil.Process) -> int:
    return sum(process.memory_info().rss for process in (root, *root.children(recursive=True))) >> 20


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=32)
    arguments = parser.parse_args()
    from tests import tiny_models

    with tempfile.TemporaryDirectory() as folder:
        model = tiny_models.build("llama", Path(folder, "model"), chat=True)
        with serve(model, Path(folder, "log"), *SMALL_POOL, "--async-scheduling") as server:
            started = time.monotonic()
            result = asyncio.run(soak(server, arguments.requests, arguments.clients))
    print(*(f"{name:22}{value}" for name, value in vars(result).items()), sep="\n")
    print(f"{'seconds':22}{time.monotonic() - started:.0f}")
    checks = {
        "the engine died": result.alive,
        "a block leaked": result.every_block_returned,
        "nothing was preempted": result.preemptions > 0,
        "nothing was probed": result.probed_tokens > 0,
        "an answer differs from its run alone": result.largest_difference < TOLERANCE,
        "memory grew after the first quarter": result.memory_mib[-1] - result.memory_mib[1]
        < MEMORY_GROWTH_MIB,
    }
    failures = [failure for failure, passed in checks.items() if not passed]
    print("FAILED: " + "; ".join(failures) if failures else "passed")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
