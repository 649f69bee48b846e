"""Runs the tests in real installs of several vLLM releases, one at a time. Each takes about 9 GB."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tools.releases import INSTALLS

ROOT = Path(__file__).resolve().parents[1]


def run_on(release: str) -> str:
    run = INSTALLS[release]
    with tempfile.TemporaryDirectory(prefix=f"vllm-{release}-") as folder:
        python = f"{folder}/venv/bin/python"
        uv = [sys.executable, "-m", "uv", "--quiet"]
        tools = ("pytest", "pytest-timeout", "hypothesis")
        steps = {
            "venv": [*uv, "venv", "--python", sys.executable, f"{folder}/venv"],
            "install": [*uv, "pip", "install", "--python", python, f"vllm=={release}", *run.requirements],
            "tests": [python, "-m", "pytest", "-q", "-p", "no:cacheprovider", *run.pytest_arguments],
        }
        steps["install"] += [*tools, "--editable", str(ROOT)]
        # Caches go with the install. Without bytecode, each new process would compile torch and vLLM again.
        caches = {"UV_CACHE_DIR": f"{folder}/uv", "VLLM_CACHE_ROOT": f"{folder}/vllm"}
        environment = {**os.environ, **caches, "PYTHONDONTWRITEBYTECODE": ""}
        for name, command in steps.items():
            print(f"vLLM {release}: {name}", flush=True)
            if subprocess.run(command, cwd=ROOT, env=environment).returncode:
                return f"FAILED ({name})"
    return "passed"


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
