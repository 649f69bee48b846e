"""Mixed requests from many clients, to a tiny model whose pool is small, with a small RAM tier and a folder
behind it. One request in ten is aborted. Meanwhile an operator loads, pins and removes their documents,
and damages their files.

python -m benchmarks.soak [--requests 2000] [--clients 32] [--share | --hybrid]
"""

import argparse
import asyncio
import json
import os
import random
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp
import httpx
import psutil

from benchmarks.soak_operator import ADMIN_KEY, DOCUMENTS, Operator
from tests.spans.helpers import Case, text
from tests.spans.offloading import span_files, tiering
from tests.spans.server import SMALL_POOL, Server, serve

TOLERANCE = 1e-3
MEMORY_GROWTH_MIB = 32
# Each is also run alone, which takes longer than under load.
MOST_DISTINCT_REQUESTS = 500
REQUESTS_PER_OPERATION = 20
# Of 16 KiB. The documents take 240 under both salts.
RAM_BLOCKS, DISK_BLOCKS = 192, 216
# These fill up to a bound of their own, and hold no request or span.
BOUNDED = ("logged_reasons", "_stream_pool", "_event_pool", "_buffer_pool", "_warned")
# A request is admitted with room for its prompt, so it takes long answers to cause preemptions. In each 500
# requests these are a burst of them, made from the first two seeds.
BURST, NUM_LONG_SEEDS = range(20, 38), 2
Answer = list[dict[str, float]]


@dataclass
class Result:
    finished: int = 0
    aborted: int = 0
    preemptions: float = 0
    span_hits: float = 0
    hits_by_tier: dict[str, float] = field(default_factory=dict)
    evictions: float = 0
    damaged_files: float = 0
    most_files: int = 0
    probed_tokens: float = 0
    operations: dict[str, int] = field(default_factory=dict)
    faults: dict[str, int] = field(default_factory=dict)
    leaks: dict[str, int] = field(default_factory=dict)
    shared_blocks: dict[str, int] = field(default_factory=dict)
    largest_difference: float = 0
    memory_mib: list[int] = field(default_factory=list)
    alive: bool = False
    every_block_returned: bool = False
    seconds_under_load: int = 0


def make_request(seed: int) -> dict[str, Any]:
    rng = random.Random(seed)
    body: dict[str, Any] = {"ignore_eos": True, "return_tokens_as_token_ids": True, "temperature": 0}
    if seed < NUM_LONG_SEEDS:
        case = Case.of(text(0, 7), *DOCUMENTS[7 : 8 + seed], text(seed, 3))
        markers = case.markers | ({} if seed else {"gap_length": 4})
        return body | {"prompt": case.tokens, "max_tokens": 100, "vllm_xargs": markers}
    documents = rng.sample(DOCUMENTS, rng.randint(1, 4))
    case = Case.of(text(rng.randrange(3), rng.choice([0, 7, 40])), *documents, text(seed, rng.randint(1, 9)))
    kind = rng.choice(["spans"] * 6 + ["salted", "plain", "plain", "exact"])
    if kind != "plain":
        body["vllm_xargs"] = case.markers | {"gap_length": rng.choice([0, 4, 32])}
        if seed % 2:
            # The default policy, which probes.
            del body["vllm_xargs"]["gap_length"]
    body |= {"salted": {"cache_salt": "tenant"}, "exact": {"prompt_logprobs": 0}}.get(kind, {})
    return body | {"prompt": case.tokens, "max_tokens": rng.choice([2, 4, 8, 24])}


async def ask(http: aiohttp.ClientSession, seed: int, **changes: object) -> Answer:
    body = make_request(seed) | {"logprobs": 5} | changes
    async with http.post("/v1/completions", json=body, raise_for_status=True) as response:
        return (await response.json())["choices"][0]["logprobs"]["top_logprobs"]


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


async def soak(server: Server, requests: int, clients: int, folder: Path | None = None) -> Result:
    """With a `folder`, the server is the one that `main` starts there, and has an operator."""
    result = Result()
    # The server closes a connection that has been idle for 5 seconds.
    connector, timeout = aiohttp.TCPConnector(limit=0, keepalive_timeout=2), aiohttp.ClientTimeout(300)
    async with aiohttp.ClientSession(
        server.url, connector=connector, timeout=timeout, headers={"Authorization": f"Bearer {ADMIN_KEY}"}
    ) as http:
        operator = Operator(server, http, folder / "kv") if folder else None
        if folder and operator:
            await operator.learn_ids()
            at_first = await _state_at_rest(http, folder)
        answers = await _under_load(server, http, operator, requests, clients, result)
        await asyncio.sleep(1)
        if folder and operator:
            await operator.check_the_catalogue()
            await operator.remove_all()
            result.operations, result.faults = dict(operator.counts), dict(operator.faults)
            result.most_files = operator.most_files
            result.damaged_files = server.metric("span_cache_damaged_files_total")
            result.leaks = _growth(at_first, await _state_at_rest(http, folder))
        result.every_block_returned = server.reset()
        for seed, under_load in answers.items():
            # Under a salt of its own, it finds nothing in any tier.
            alone = await ask(http, seed, cache_salt=f"alone {seed}")
            result.largest_difference = max(
                result.largest_difference, *(distance(alone, one) for one in under_load)
            )
        await asyncio.sleep(1)
        result.every_block_returned &= server.reset()
        async with http.get("/health") as response:
            result.alive = response.ok
    return result


async def _under_load(
    server: Server,
    http: aiohttp.ClientSession,
    operator: Operator | None,
    requests: int,
    clients: int,
    result: Result,
) -> dict[int, list[Answer]]:
    answers: dict[int, list[Answer]] = {}
    rng, root = random.Random(0), psutil.Process(server.process.pid)
    # Most repeat an earlier request, under other company and another state of the cache.
    num_distinct = min(requests // 5, MOST_DISTINCT_REQUESTS)
    ranges = (
        (0, NUM_LONG_SEEDS) if n % 500 in BURST else (NUM_LONG_SEEDS, num_distinct) for n in range(requests)
    )
    work = iter(enumerate([rng.randrange(*bounds) for bounds in ranges]))
    latency, operation_is_due, started = 1.0, asyncio.Event(), time.monotonic()

    async def run_client() -> None:
        nonlocal latency
        for number, seed in work:
            if number % (requests // 4) == 0:
                result.memory_mib.append(_memory(root))
            if number % REQUESTS_PER_OPERATION == 0:
                operation_is_due.set()
            if number % 10 == 9:
                # As it arrives, in the queue, or while it runs.
                await _abort(http, seed, after=latency * rng.choice([0.01, 0.4, 0.9, 1.2]))
                result.aborted += 1
            else:
                sent = time.monotonic()
                answer = await ask(http, seed)
                latency += (time.monotonic() - sent - latency) / 10
                answers.setdefault(seed, []).append(answer)
                result.finished += 1

    def counters() -> list[float]:
        names = ("num_preemptions", "span_cache_hits", "span_cache_probed_tokens", "span_cache_evictions")
        return [server.metric(f"{name}_total") for name in names]

    before, all_clients = counters(), asyncio.gather(*(run_client() for _ in range(clients)))
    all_clients.add_done_callback(lambda _: operation_is_due.set())
    while operator and not all_clients.done():
        await operation_is_due.wait()
        operation_is_due.clear()
        await operator.act()
    await all_clients
    result.seconds_under_load = round(time.monotonic() - started)
    result.memory_mib.append(_memory(root))
    increases = (now - then for now, then in zip(counters(), before, strict=True))
    result.preemptions, result.span_hits, result.probed_tokens, result.evictions = increases
    for tier in ("gpu", "ram", "disk"):
        result.hits_by_tier[tier] = server.metric("span_cache_tier_hits_total", tier=tier)
    return answers


async def _abort(http: aiohttp.ClientSession, seed: int, after: float) -> None:
    """Hang up, on a request that is too long to have finished."""
    task = asyncio.ensure_future(ask(http, seed, max_tokens=250))
    await asyncio.sleep(after)
    task.cancel()
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()


async def _state_at_rest(http: aiohttp.ClientSession, folder: Path) -> dict[str, int]:
    """With the pool and RAM emptied. The second reset comes after the steps that the first has caused."""
    for _ in range(2):
        await asyncio.sleep(1)
        async with http.post("/reset_prefix_cache?reset_external=true", raise_for_status=True):
            pass
    return json.loads((folder / "state").read_text()) | {"span files": len(span_files(folder / "kv"))}


def _growth(before: dict[str, int], after: dict[str, int]) -> dict[str, int]:
    grown = {path: size - before.get(path, 0) for path, size in after.items() if not path.endswith(BOUNDED)}
    return {path: count for path, count in grown.items() if count > 0}


def _memory(root: psutil.Process) -> int:
    return sum(process.memory_info().rss for process in (root, *root.children(recursive=True))) >> 20


def _ask_the_worker(server: Server, method: str) -> Any:
    response = httpx.post(f"{server.url}/collective_rpc", json={"method": method}).raise_for_status()
    return response.json()["results"][0]


def build_model(folder: Path, name: str = "qwen3") -> str:
    """Its 512 tokens are spelt as their numbers. A real vocabulary would slow each step."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    from tests import tiny_models

    words = Tokenizer(models.WordLevel({str(token): token for token in range(512)}, unk_token="3"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    # The anchor has a whole block, which sources share, and part of another.
    template = " ".join(map(str, [1, *text("anchor", 23)])) + " {{ messages[0].content }}"
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(folder)
    return tiny_models.build(name, folder)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--share", action="store_true", help="share blocks, and check that none is written")
    parser.add_argument("--hybrid", action="store_true", help="use a model with recurrent layers")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory(prefix="soak") as name:
        folder = Path(name)
        tiers = tiering(folder / "kv", cpu_bytes_to_use=RAM_BLOCKS << 14)
        offloading = json.dumps(tiers | {"engine_id": folder.name})
        options = [*SMALL_POOL, "--async-scheduling", f"--kv-transfer-config={offloading}"]
        options += ["--scheduler-cls=benchmarks.soak_state.Scheduler", "--distributed-executor-backend=uni"]
        paths = filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
        variables = {"VLLM_V1_SPANS_ROUTES": "1", "PYTHONPATH": os.pathsep.join(paths)}
        # On so small a model, a second thread spends its time waiting for the core that the clients are on.
        variables |= {"SOAK_STATE_FILE": str(folder / "state"), "OMP_NUM_THREADS": "1"}
        variables |= {
            "VLLM_V1_SPANS_DISK_LIMIT": f"{20 * DISK_BLOCKS}KiB",
            "VLLM_V1_SPANS_ADMIN_KEY": ADMIN_KEY,
        }
        if arguments.share:
            variables["VLLM_V1_SPANS_SHARE"] = "1"
            options.append("--worker-extension-cls=tests.spans.features.sharing.source_watch.SourceWatch")
        if arguments.hybrid:
            variables["VLLM_V1_SPANS_RECURRENT"] = "force"
            # States take room too, and each token that is repaired brings a lead-in.
            options += ["--num-gpu-blocks-override=144", '--gap-policy-config={"effort": 0.03}']
        model = build_model(folder / "model", "qwen3.5" if arguments.hybrid else "qwen3")
        with serve(model, folder / "log", *options, **variables) as server:
            started = time.monotonic()
            try:
                if arguments.share:
                    _ask_the_worker(server, "watch_sources")
                result = asyncio.run(soak(server, arguments.requests, arguments.clients, folder))
                if arguments.share:
                    result.shared_blocks = _ask_the_worker(server, "watched_sources")
            except Exception:
                print(server.log.read_text()[-6000:], file=sys.stderr)
                raise
        left_in_shared_memory = list(Path("/dev/shm").glob(f"vllm_offload_{folder.name}*"))
    print(*(f"{name:22}{value}" for name, value in vars(result).items()), sep="\n")
    print(f"{'seconds':22}{time.monotonic() - started:.0f}")
    operations = ("loads", "pins", "refused_pins", "removals", "removals_in_use", "unpins")
    checks = {
        "the engine died": result.alive,
        "shared memory was left behind": not left_in_shared_memory,
        "the folder was over its limit": 0 < result.most_files <= DISK_BLOCKS,
        "no file was damaged": result.damaged_files > 0,
        "a block leaked": result.every_block_returned,
        "state leaked": not result.leaks,
        "the operator found a fault": not result.faults,
        "a document was too short to splice": arguments.hybrid or "too_short" not in result.operations,
        "nothing was preempted": result.preemptions > 0,
        "no block was shared": not arguments.share or result.shared_blocks["checked"] > 0,
        "a shared block was written": not result.shared_blocks.get("written"),
        "nothing was probed": result.probed_tokens > 0,
        "a tier had no hit": all(result.hits_by_tier.values()),
        "a kind of operation never happened": all(map(result.operations.get, operations)),
        "an answer differs from its run alone": result.largest_difference < TOLERANCE,
        "memory grew after the first quarter": result.memory_mib[-1] - result.memory_mib[1]
        < MEMORY_GROWTH_MIB,
    }
    failures = [failure for failure, passed in checks.items() if not passed]
    print("FAILED: " + "; ".join(failures) if failures else "passed")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
