"""A folder of spans: its limit, the cost of verifying its files, and listing a large catalogue.

python -m benchmarks.folder limit verify list [--folder DIR] [--model M]
"""

import argparse
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

from tests import tiny_models
from tests.spans import helpers
from tests.spans.helpers import Case, doc, text
from tests.spans.offloading import empty_the_pool, on_disk, run_counting, settle, span_files
from vllm_patches.bench.samples import MODEL

LIMIT, MOST_VERIFYING = 64 << 20, 1.1


def keeps_to_its_limit(llm: Any, folder: Path) -> bool:
    """A document of 500 tokens takes 32 files of 20 KiB."""
    count, largest = 3 * LIMIT // (32 * 20480) + 1, 0
    for number in range(count):
        Case.of(text(0, 5), doc(number, 500), text(1, 3)).run(llm, 0, max_tokens=1)
        settle(llm)
        if number % 10 == 0 or number == count - 1:
            largest = max(largest, sum(file.stat().st_size for file in span_files(folder)))
    print(f"{count} documents, three times the limit: the spans took at most {largest / LIMIT:.1%} of it")
    return largest <= LIMIT


def verifying_is_cheap(llm: Any, rounds: int) -> bool:
    """Beside vLLM's own reader, which checks nothing, on the same files."""
    case = Case.of(text(0, 1), *(doc(number, 500) for number in range(4)), text(1, 1))
    case.run(llm, 0, max_tokens=1)
    from vllm.v1.kv_offload.tiering.fs import io, manager

    readers = {"verified": manager.batch_load_block, "unverified": io.batch_load_block.__wrapped__}
    seconds: dict[str, list[float]] = {name: [] for name in readers}
    for name in random.Random(0).sample([*readers] * rounds, 2 * rounds):
        empty_the_pool(llm, and_ram=True)
        with mock.patch.object(manager, "batch_load_block", readers[name]):
            started = time.perf_counter()
            found = run_counting(llm, case, 0, max_tokens=1)[1]
            seconds[name].append(time.perf_counter() - started)
        if found != {"disk": 4}:
            raise RuntimeError(f"the spans came from {found}")
    verified, unverified = map(statistics.median, seconds.values())
    print(f"2,000 tokens from disk: {unverified:.3f} s unverified, {verified:.3f} s verified")
    return verified <= MOST_VERIFYING * unverified


def lists_in_linear_time(llm: Any) -> bool:
    """Each document has one file, which the listing looks for."""
    cache = helpers.scheduler_of(llm).span_cache
    desk, backing, per_document, stored = cache.features["library"].desk, cache.planner.sources.backing, [], 0
    (folder,) = backing._tiers.folders
    for count in (12_500, 100_000):
        for first in range(stored, count, 500):
            desk.begin("call", [text(number, 15) for number in range(first, first + 500)], None, False)
            for entry in cache.features["library"].library.calls["call"].entries:
                (file,) = (Path(folder.path_of(key)) for key in backing.keys_of(entry.document))
                file.parent.mkdir(parents=True, exist_ok=True)
                with file.open("wb") as opened:
                    opened.truncate(folder.block_bytes)
            desk.end("call", True).result()
        while desk.catch_up().result():
            while desk.has_news:
                desk.take_news()
        stored, after, num_listed, in_engine = count, "", 0, []
        started = time.perf_counter()
        while after or not in_engine:
            asked = time.perf_counter()
            answer = desk.page(None, after)
            in_engine.append(time.perf_counter() - asked)
            after, num_listed = answer.result()["last"], num_listed + len(answer.result()["data"])
        took = time.perf_counter() - started
        print(
            f"listing {num_listed} documents: {took:.1f} s, {1e3 * max(in_engine):.1f} ms of a step at most"
        )
        per_document.append(took / count)
    return num_listed == stored and per_document[1] < 2 * per_document[0] and max(in_engine) < 0.02


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=["limit", "verify", "list"])
    parser.add_argument("--folder", help="on the disk to measure (default: the temporary folder)")
    parser.add_argument("--model", default=MODEL, help="whose spans are loaded")
    parser.add_argument("--rounds", type=int, default=25)
    arguments = parser.parse_args()
    with (
        helpers.environment(**helpers.ENVIRONMENT),
        tempfile.TemporaryDirectory(dir=arguments.folder) as name,
    ):
        root, met = Path(name), {}
        tiny = tiny_models.build("llama", root / "model")
        if "limit" in arguments.parts:
            settings = {"VLLM_V1_SPANS_DISK_LIMIT": str(LIMIT)}
            with helpers.engine(tiny, settings, **on_disk(root / "limit")) as llm:
                met["within the limit"] = keeps_to_its_limit(llm, root / "limit")
        if "verify" in arguments.parts:
            options = on_disk(root / "load", cpu_bytes_to_use=1 << 30) | {"kv_cache_memory_bytes": 1 << 30}
            with helpers.engine(arguments.model, **options) as llm:
                met["verifying adds at most 10%"] = verifying_is_cheap(llm, arguments.rounds)
        if "list" in arguments.parts:
            with helpers.engine(tiny, {"VLLM_V1_SPANS_ROUTES": "1"}, **on_disk(root / "list")) as llm:
                met["a linear list that stalls no step"] = lists_in_linear_time(llm)
    print(*(f"{target}: {'met' if passed else 'MISSED'}" for target, passed in met.items()), sep="\n")
    return int(not all(met.values()))


if __name__ == "__main__":
    sys.exit(main())
