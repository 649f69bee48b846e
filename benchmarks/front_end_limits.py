"""How long one oversized request holds up a server's other clients, and what a huge file costs `spans add`.

python -m benchmarks.front_end_limits

A stall is the longest wait for `/health`, which is asked again and again while the request is served. The
requests have too many tokens for the model, or just a few, so the engine does next to nothing. `spans add`
talks to a mock, and its memory is the peak resident size of its process.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx

from tests.cli.mock_server import listen
from tests.spans.server import SMALL_POOL, serve
from vllm_patches.bench.samples import MODEL, REVISION

SERVERS = {
    "stock": {"VLLM_PATCHES_SPAN_CACHE": "0"},
    "span cache": {"VLLM_V1_SPANS_ROUTES": "1", "VLLM_V1_SPANS_AUTO_MIN_TOKENS": "256"},
}
# Its own VmHWM, because a child's ru_maxrss starts at its parent's.
ADD_AND_REPORT_MEMORY = """
import re, sys
from vllm_patches.cli import main
status = main(sys.argv[1:])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1], file=sys.stderr)
sys.exit(status)
"""


def requests() -> Iterator[tuple[str, str, dict[str, Any]]]:
    def chat(content: list[dict[str, Any]]) -> dict[str, Any]:
        return {"model": "model", "max_tokens": 1, "messages": [{"role": "user", "content": content}]}

    part = {"type": "text", "text": "a"}
    keys = {f"unknown_{number}": 1 for number in range(200_000)}
    yield "200,000 unknown keys on a part", "/v1/chat/completions", chat([part | keys])
    yield "50,000 marked Anthropic blocks", "/v1/messages", chat([part | {"cache_span": True}] * 50_000)
    yield "50,000 exempt Anthropic blocks", "/v1/messages", chat([part | {"cache_span": False}] * 50_000)
    yield "200 MB to /v1/spans", "/v1/spans", {"documents": ["word " * 40_000_000]}


def stall(url: str, path: str, body: bytes) -> tuple[float, int]:
    """The longest wait in seconds, and the request's status."""
    longest, headers = 0.0, {"Content-Type": "application/json"}
    # In pieces, since the client would otherwise copy what is left of the body at each write.
    pieces = (body[start : start + 2**20] for start in range(0, len(body), 2**20))
    headers["Content-Length"] = str(len(body))
    with httpx.Client(timeout=120) as one, httpx.Client(timeout=120) as other, ThreadPoolExecutor() as pool:
        sent = pool.submit(one.post, url + path, content=pieces, headers=headers)
        while not sent.done():
            started = time.perf_counter()
            other.get(f"{url}/health")
            longest = max(longest, time.perf_counter() - started)
            time.sleep(0.005)
        return longest, sent.result().status_code


def measure_server(name: str, folder: Path, runs: int) -> None:
    with serve(MODEL, folder / "log", f"--revision={REVISION}", *SMALL_POOL, **SERVERS[name]) as server:
        for label, path, body in requests():
            if name == "stock" and path == "/v1/spans":
                continue
            encoded = json.dumps(body).encode()
            seconds, statuses = zip(*(stall(server.url, path, encoded) for _ in range(runs)), strict=True)
            spread = f"({min(seconds):.2f} to {max(seconds):.2f})"
            print(
                f"{name:<12}{label:<33}stall {statistics.median(seconds):.2f} s {spread}, HTTP {statuses[-1]}"
            )


def measure_files(folder: Path, megabytes: int) -> None:
    def answer(path: str, headers: object, body: dict[str, Any]) -> tuple[int, object]:
        span = {"id": "span-0", "tokens": 99, "place": ["gpu"], "pinned": True, "hits": 0}
        return 200, {"data": [span] * len(body["documents"])}

    # Each line has 100 kB.
    for name, line in (
        ("text.txt", "word " * 20_000),
        ("lines.jsonl", json.dumps({"text": "word " * 20_000})),
    ):
        with (file := folder / name).open("w") as opened:
            opened.writelines([line + "\n"] * (10 * megabytes))
        with listen(answer) as url:
            command = [
                sys.executable,
                "-c",
                ADD_AND_REPORT_MEMORY,
                "spans",
                "add",
                "--pin",
                str(file),
                "--url",
                url,
            ]
            started = time.perf_counter()
            done = subprocess.run(command, capture_output=True, text=True, check=False)
        seconds, peak = time.perf_counter() - started, int(done.stderr.split()[-1]) / 1000
        label = f"spans add, {megabytes} MB of {name}"
        print(f"{label:<45}{seconds:.1f} s, {peak:.0f} MB, exit status {done.returncode}")
        file.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="of each request")
    parser.add_argument("--file-megabytes", type=int, default=1000)
    parser.add_argument("--only", nargs="+", choices=[*SERVERS, "files"], default=[*SERVERS, "files"])
    arguments = parser.parse_args()
    if min(arguments.runs, arguments.file_megabytes) < 1:
        parser.error("--runs and --file-megabytes must be 1 or more")
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.only:
            if name == "files":
                measure_files(Path(folder), arguments.file_megabytes)
            else:
                measure_server(name, Path(folder), arguments.runs)


if __name__ == "__main__":
    main()
