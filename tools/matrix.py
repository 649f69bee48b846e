"""Runs the tests in real installs of several vLLM releases, one at a time."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from tools.environments import Environment
from tools.releases import INSTALLS


def run_on(release: str) -> str:
    run = INSTALLS[release]
    with tempfile.TemporaryDirectory(prefix=f"vllm-{release}-") as folder:
        environment = Environment(Path(folder))
        print(f"vLLM {release}: install", flush=True)
        if not environment.install(release, run.requirements):
            return "FAILED (install)"
        failed = []
        for suite in run.suites:
            print(f"vLLM {release}: {suite[0]}", flush=True)
            if not environment.passes(suite):
                failed.append(suite[0])
    return f"FAILED ({', '.join(failed)})" if failed else "passed"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("releases", nargs="*", metavar="RELEASE", help=f"default: {' '.join(INSTALLS)}")
    releases = parser.parse_args().releases or list(INSTALLS)
    if unknown := [release for release in releases if release not in INSTALLS]:
        parser.error(f"tools/releases.py has no run for {', '.join(unknown)}; it has {', '.join(INSTALLS)}")

    results = []
    for release in releases:
        start = time.monotonic()
        results.append((release, run_on(release), time.monotonic() - start))
    for release, result, seconds in results:
        print(f"vLLM {release}: {result} in {seconds:.0f} s")
    return int(any(result != "passed" for _, result, _ in results))


if __name__ == "__main__":
    sys.exit(main())
