"""`vllm-patches estimate`: how near it comes to a real server, and its time and memory on long logs.

python -m benchmarks.estimate accuracy speed [--text SQUAD] [--model M] [--requests 10000 100000]

With `--text`, `accuracy` has one more log: conversations about that file's paragraphs, with its questions.
"""

import argparse
import contextlib
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import httpx
import psutil

from tests.spans.server import Server, serve
from vllm_patches.bench import prompts, samples, sets
from vllm_patches.bench.data import Example, Turn

Body = dict[str, Any]
GRANITE, SEED = "ibm-granite/granite-4.0-350m", 300
# Each gives a log one small corpus. The usual repair was chosen with seeds of up to 800.
SEEDS = [900, 1000]
MOST_ERROR, MOST_SECONDS = 0.1, 300
# The set, its requests for each seed, and their documents' number and length.
LOGS = (
    ("look-alike", 40, 6, 150),
    ("tool-result", 32, 3, 400),
    ("four-topics", 40, 6, 150),
    ("four-turns", 40, 6, 150),
)


def estimate(model: str, bodies: Iterable[Body], folder: Path) -> tuple[dict[str, int], float, int]:
    """The tokens computed, the seconds, and the most memory of all its processes, in MiB."""
    with (folder / "log.jsonl").open("w") as file:
        file.writelines(f"{json.dumps(body)}\n" for body in bodies)
    command = [sys.executable, "-m", "vllm_patches", "estimate", file.name, "--model", model, "--json"]
    started, peak = time.monotonic(), 0
    with psutil.Popen(command, stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(one.memory_full_info().pss for one in (process, *process.children())))
            time.sleep(1)
        return json.load(process.stdout)["computed_tokens"], time.monotonic() - started, peak >> 20


def computed(server: Server, bodies: Sequence[Body], salt: str) -> int:
    """A request that was planned is counted by the engine, its probe and sources included."""
    before, total = server.metric("span_cache_side_computed_tokens_total"), 0
    for body in bodies:
        answer = httpx.post(
            f"{server.url}/v1/chat/completions", json=body | {"cache_salt": salt}, timeout=900
        )
        usage = answer.raise_for_status().json()["usage"]
        details = usage["prompt_tokens_details"]
        if details["span_cache"]["reason"] not in (None, "attention_too_spread", "failed_probe"):
            total += usage["prompt_tokens"] - details["cached_tokens"]
    time.sleep(1)
    return total + round(server.metric("span_cache_side_computed_tokens_total") - before)


def without_markers(body: Body) -> Body:
    return json.loads(
        json.dumps(body), object_hook=lambda one: {k: v for k, v in one.items() if k != "cache_span"}
    )


def real_conversations(squad: Path, seed: int) -> Iterator[Example]:
    """Ten conversations, each with 6 of the same 12 paragraphs. Its four turns ask about different ones."""
    rng, articles = random.Random(seed), json.loads(squad.read_bytes())["data"]
    corpus = rng.sample([paragraph for article in articles for paragraph in article["paragraphs"]], 12)
    for shown in (rng.sample(corpus, 6) for _ in range(10)):
        history: list[Turn] = []
        for asked in (rng.choice(paragraph["qas"]) for paragraph in rng.sample(shown, 4)):
            yield Example(asked["question"], tuple(one["context"] for one in shown), history=tuple(history))
            history.append(Turn(asked["question"], asked["answers"][0]["text"]))


def accuracy(model: str, seeds: Sequence[int], squad: Path | None, folder: Path) -> dict[str, bool]:
    examples = {
        name: [one for seed in seeds for one in sets.generate(name, count, seed, *shape)]
        for name, count, *shape in LOGS
    }
    if squad:
        examples["real text"] = [one for seed in seeds for one in real_conversations(squad, seed)]
    logs, real, met = {}, {}, {}
    options = ["--max-model-len=4096", "--kv-cache-memory-bytes=8589934592", "--block-size=16"]
    with serve(model, folder / "server.log", *options, VLLM_V1_SPANS_DISCOVER="1") as server:
        for name, some in examples.items():
            bodies = logs[name] = [{"messages": prompts.chat(one, True), "max_tokens": 1} for one in some]
            real[name, "marked"] = computed(server, bodies, f"{name} marked")
            real[name, "discovered"] = computed(
                server, list(map(without_markers, bodies)), f"{name} discovered"
            )
    for name, bodies in logs.items():
        found = estimate(model, bodies, folder)[0]
        errors = {mode: found[mode] / real[name, mode] - 1 for mode in ("marked", "discovered")}
        for mode, error in errors.items():
            print(f"{name:12}{mode:11} server {real[name, mode]:6}, estimate {found[mode]:6} ({error:+.1%})")
        met[f"{name} within 10%"] = max(map(abs, errors.values())) <= MOST_ERROR
    return met


def long_log(count: int) -> Iterator[Body]:
    """Each has 6 documents of about 500 tokens, from 5,000 of which a few are popular."""
    words, rng = " ".join(samples.DOCUMENTS.values()).split(), random.Random(SEED)
    corpus = [" ".join(rng.choices(words, k=400)) + ".\n\n" for _ in range(5000)]
    for number in range(count):
        drawn = dict.fromkeys(int(len(corpus) ** rng.random()) for _ in range(30))
        parts = [{"type": "text", "text": corpus[one], "cache_span": True} for one in list(drawn)[:6]]
        question = {"type": "text", "text": f"What do these notes say about case {number}, in a few words?"}
        yield {"messages": [{"role": "user", "content": [*parts, question]}]}


def is_quick(model: str, counts: Sequence[int], folder: Path) -> bool:
    found = []
    for count in counts:
        found.append(estimate(model, long_log(count), folder)[1:])
        print(f"{count} requests: {found[-1][0]:.0f} s, {found[-1][1]} MiB", flush=True)
    (seconds, memory), (later_seconds, later_memory) = found[0], found[-1]
    is_linear = later_seconds / counts[-1] <= 1.2 * seconds / counts[0] and later_memory <= 1.2 * memory
    return seconds <= MOST_SECONDS * max(counts[0] / 10_000, 1) and is_linear


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=["accuracy", "speed"])
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS, help="of the logs for `accuracy`")
    parser.add_argument("--text", type=Path, metavar="SQUAD")
    parser.add_argument("--requests", type=int, nargs="+", default=[10_000, 100_000])
    arguments, met = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as name:
        if "accuracy" in arguments.parts:
            met |= accuracy(arguments.model, arguments.seeds, arguments.text, Path(name))
        if "speed" in arguments.parts:
            met["quick, linear and flat"] = is_quick(arguments.model, arguments.requests, Path(name))
    print(*(f"{target}: {'met' if passed else 'MISSED'}" for target, passed in met.items()), sep="\n")
    return int(not all(met.values()))


if __name__ == "__main__":
    sys.exit(main())
