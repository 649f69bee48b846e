"""Reuse on two real servers behind `vllm-router`, with one folder or two, beside one server's.

python -m benchmarks.replicas [--requests 200]
"""

import argparse
import json
import random
import sys
import tempfile
from contextlib import AbstractContextManager
from pathlib import Path

import httpx

from tests import tiny_models
from tests.spans.characters import with_characters
from tests.spans.offloading import tiering
from tests.spans.replicas import router
from tests.spans.server import Server, serve


def reuse(url: str, count: int, salt: str) -> str:
    """Each request has 4 of 200 documents of 300 tokens."""
    rng, totals = random.Random(0), dict.fromkeys(("prompt", "reused", "stored"), 0)
    corpus = ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz ", k=300)) for _ in range(200)]
    for number in range(count):
        parts = [{"type": "text", "text": one, "cache_span": True} for one in rng.sample(corpus, 4)]
        content = [
            {"type": "text", "text": f"Case {number}."},
            *parts,
            {"type": "text", "text": "Which is it?"},
        ]
        body = {"model": "model", "messages": [{"role": "user", "content": content}], "max_tokens": 1}
        answer = httpx.post(f"{url}/v1/chat/completions", json=body | {"cache_salt": salt}, timeout=120)
        usage = answer.raise_for_status().json()["usage"]
        found = usage["prompt_tokens_details"]["span_cache"] | {"prompt": usage["prompt_tokens"]}
        totals = {name: total + found[name] for name, total in totals.items()}
    return f"{totals['reused'] / totals['prompt']:.1%} of prompt tokens reused, {totals['stored']} stored"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--requests", type=int, default=200)
    count = parser.parse_args().requests
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        model = with_characters(tiny_models.build("llama", root / "weights"), root / "model")

        def start(log: str, folder: str) -> AbstractContextManager[Server]:
            transfer = json.dumps(tiering(root / folder))
            options = [
                "--max-model-len=2048",
                "--kv-cache-memory-bytes=536870912",
                f"--kv-transfer-config={transfer}",
            ]
            return serve(model, root / log, *options, OMP_NUM_THREADS="1")

        with start("first.log", "shared") as first:
            print(f"{'one server':22}{reuse(first.url, count, 'alone')}", flush=True)
            for setup, folder in (("two, one folder", "shared"), ("two, a folder each", "own")):
                with (
                    start("second.log", folder) as second,
                    router([first, second], root / "router.log", "--policy=round_robin") as url,
                ):
                    print(f"{setup:22}{reuse(url, count, folder)}", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
