"""Runs the recipes of docs/discovery.md against `vllm serve`, and compares their reuse with marking by hand.

python -m benchmarks.clients PYTHON [ARGUMENT FOR THE SERVER...]

PYTHON is the interpreter of an environment that has the recipes' libraries, as `make clients` builds one.
"""

import json
import os
import random
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import httpx

from tests import tiny_models
from tests.spans.features.discovery.traffic import GRANITE, prose, question
from tests.spans.server import Server, serve

TARGET, NUM_DOCUMENTS, NUM_RETRIEVED, NUM_MEASURED = 0.85, 12, 4, 12
PAGE = Path(__file__).parents[1] / "docs" / "discovery.md"
OFFLINE = {
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_TELEMETRY": "False",
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
}
# For each line that it reads, it answers one question from the documents given, and writes a line.
DRIVER = """
import json, sys
URL, MODEL, MAX_TOKENS = sys.argv[1], "model", 1
search = lambda question: retrieved
exec(sys.argv[2])
for line in sys.stdin:
    asked, retrieved = json.loads(line)
    answer(asked)
    print("answered", flush=True)
"""

Query = tuple[str, list[str]]


def queries(name: str) -> tuple[list[Query], list[Query]]:
    """Those until each document has been seen twice, and those to measure. The last has a new document."""
    generator, warm_up = random.Random(name), []
    documents = [prose((name, number), generator.randint(150, 250)) for number in range(NUM_DOCUMENTS)]

    def draw() -> Query:
        return question(generator.random()), generator.sample(documents, NUM_RETRIEVED)

    while any(sum(one in retrieved for _, retrieved in warm_up) < 2 for one in documents):
        warm_up.append(draw())
    return warm_up, [*(draw() for _ in range(NUM_MEASURED)), (question(0), [prose((name, "new"))])]


def reused(server: Server, name: str, ask: Callable[[str, list[str]], None]) -> float:
    """Cached tokens, less the fixed opening of each prompt, which is all that the last query finds."""
    warm_up, measured = queries(name)
    for query in warm_up:
        ask(*query)
    totals = [server.metric("prompt_tokens_cached_total")]
    for query in measured:
        ask(*query)
        totals.append(server.metric("prompt_tokens_cached_total"))
    return totals[-2] - totals[0] - NUM_MEASURED * (totals[-1] - totals[-2])


def by_hand(server: Server, name: str) -> float:
    def ask(asked: str, retrieved: list[str]) -> None:
        parts = [{"type": "text", "text": text, "cache_span": True} for text in retrieved]
        messages = [{"role": "user", "content": [*parts, {"type": "text", "text": asked}]}]
        body = {"model": "model", "messages": messages, "max_tokens": 1, "cache_salt": "by hand"}
        httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=60).raise_for_status()

    return reused(server, name, ask)


def by_recipe(server: Server, name: str, code: str, python: str) -> float:
    command, pipes = [python, "-I", "-c", DRIVER, server.url, code], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipes, stdout=pipes, text=True, env=os.environ | OFFLINE) as driver:

        def ask(asked: str, retrieved: list[str]) -> None:
            print(json.dumps([asked, retrieved]), file=driver.stdin, flush=True)
            if "answered\n" not in driver.stdout:
                raise RuntimeError(f"the recipe for {name} failed")

        return reused(server, name, ask)


def main() -> int:
    if len(sys.argv) < 2 or not Path(sys.argv[1]).exists():
        sys.exit(__doc__)
    recipes = re.findall(r"^### (\w+)\n\n```python\n(.*?)^```", PAGE.read_text(), re.MULTILINE | re.DOTALL)
    shares = []
    with tempfile.TemporaryDirectory() as folder:
        model = tiny_models.build("llama", Path(folder) / "model", chat=GRANITE)
        arguments = ["--max-model-len=4096", "--kv-cache-memory-bytes=256M", *sys.argv[2:]]
        variables = {"VLLM_PATCHES_SPAN_CACHE": "", "VLLM_V1_SPANS_DISCOVER": "1"}
        with serve(model, Path(folder) / "log", *arguments, **variables) as server:
            for name, code in recipes:
                found, marked = by_recipe(server, name, code, sys.argv[1]), by_hand(server, name)
                shares.append(found / marked)
                print(
                    f"{name:12}{found:7.0f} tokens reused, {marked:.0f} by hand: {shares[-1]:.0%}", flush=True
                )
    print(f"{TARGET:.0%} of marking by hand: {'met' if min(shares) >= TARGET else 'MISSED'}")
    return int(min(shares) < TARGET)


if __name__ == "__main__":
    sys.exit(main())
