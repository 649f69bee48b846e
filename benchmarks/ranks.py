"""Two real data-parallel ranks, with vLLM's own balancer and with rank affinity, beside one engine.

python -m benchmarks.ranks TRACE [--requests 300]

The model is a tiny random one, with the span cache. TRACE is as for `benchmarks.trace`.
"""

import argparse
import random
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx

from benchmarks.trace.prompts import Part, read_trace
from tests import tiny_models
from tests.spans.characters import with_characters
from tests.spans.helpers import Case, doc, text
from tests.spans.server import Server, serve

CLIENTS, CONVERSATIONS, TURNS, POOL_BLOCKS = 8, 48, 6, 8192
MOST_TOKENS, MOST_SHARE = 1.15, 0.65


def computed(server: Server, route: str, **body: Any) -> int:
    answer = httpx.post(f"{server.url}/v1/{route}", json=body | {"max_tokens": 1}, timeout=600)
    usage = answer.raise_for_status().json()["usage"]
    return usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]


def words(seed: object, length: int) -> str:
    return "".join(random.Random(str(seed)).choices("abcdefghijklmnopqrstuvwxyz ", k=length))


def converse(server: Server, number: object, turns: range = range(TURNS)) -> int:
    messages, total = [{"role": "system", "content": words("system", 200)}], 0
    for turn in range(turns.stop):
        messages.append({"role": "user", "content": words((number, turn), 60 if turn else 600)})
        total += computed(server, "chat/completions", messages=messages) if turn in turns else 0
        messages.append({"role": "assistant", "content": words((number, turn, "answer"), 100)})
    return total


def complete(server: Server, case: Case) -> int:
    return computed(server, "completions", prompt=case.tokens, vllm_xargs=case.markers if case.spans else {})


def case_of(parts: Sequence[Part]) -> Case:
    return Case.of(*((doc if one.kind in ("passage", "web") else text)(one[:2], one.length) for one in parts))


def measure(server: Server, trace: Sequence[Sequence[Part]]) -> dict[str, tuple[int, float]]:
    """By workload: the prompt tokens that were not cached, and the busier rank's share of the requests."""
    workloads: dict[str, tuple[Callable[[Any], int], Sequence[Any]]] = {
        "conversations": (lambda number: converse(server, number), range(CONVERSATIONS)),
        "one hot conversation": (lambda n: converse(server, "hot", range(n // 30, n // 30 + 1)), range(240)),
        "one hot document": (
            lambda n: complete(server, Case.of(text(n, 80), doc(0, 800), text(0, 12))),
            range(240),
        ),
        "retrieval trace": (lambda parts: complete(server, case_of(parts)), trace),
    }
    found = {}
    for name, (send, items) in workloads.items():
        before = [server.metric("request_success_total", engine=rank) for rank in "01"]
        with ThreadPoolExecutor(CLIENTS) as clients:
            total = sum(clients.map(send, items))
        served = [server.metric("request_success_total", engine=rank) - before[int(rank)] for rank in "01"]
        found[name] = total, max(served) / sum(served)
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--requests", type=int, default=300, help="of the trace")
    arguments = parser.parse_args()
    trace, results = read_trace(arguments.trace)[: arguments.requests], {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = with_characters(tiny_models.build("llama", folder / "weights"), folder / "model")
        for setup, ranks, affinity in (
            ("one engine", 1, "0"),
            ("stock balancer", 2, "0"),
            ("rank affinity", 2, "1"),
        ):
            options = [
                f"--data-parallel-size={ranks}",
                f"--num-gpu-blocks-override={2 * POOL_BLOCKS // ranks}",
            ]
            options += ["--block-size=16", "--max-model-len=12288"]
            with serve(
                model, folder / "log", *options, VLLM_PATCHES_RANK_AFFINITY=affinity, OMP_NUM_THREADS="1"
            ) as server:
                results[setup] = measure(server, trace)
            for workload, (tokens, share) in results[setup].items():
                times = tokens / results["one engine"][workload][0]
                print(
                    f"{setup:16}{workload:22}{tokens:8} tokens {times:5.2f}x, {share:4.0%} on one rank",
                    flush=True,
                )
    ours = results["rank affinity"]
    is_met = ours["conversations"][0] <= MOST_TOKENS * results["one engine"]["conversations"][0]
    is_met &= all(share <= MOST_SHARE for workload, (_, share) in ours.items() if "hot" in workload)
    print(f"targets {MOST_TOKENS}x and {MOST_SHARE:.0%}: {'met' if is_met else 'MISSED'}")
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
