"""What the package costs a Python at start: the hook where vLLM is never imported, and `import vllm_patches`.

Each figure is timed inside a new interpreter. The exit status is 1 if a median misses its target.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys

from vllm_patches.cli import HOOK_PATH

TIME_THE_IMPORT = "import time; t = time.perf_counter(); import vllm_patches; print(time.perf_counter() - t)"


def python(*arguments: str, **variables: str) -> subprocess.CompletedProcess[str]:
    # Without the bytecode, the compiler would be what is measured.
    environment = {k: v for k, v in os.environ.items() if k not in ("PYTHONDONTWRITEBYTECODE", "PYTHONPATH")}
    return subprocess.run(
        [sys.executable, *arguments], env=environment | variables, capture_output=True, text=True, check=True
    )


def hook_ms() -> float:
    """Includes the search for another `sitecustomize`, and that one's own time if there is one."""
    log = python("-X", "importtime", "-c", "pass", PYTHONPATH=HOOK_PATH).stderr
    return max(int(time) for time in re.findall(r"(\d+) \| +sitecustomize$", log, re.MULTILINE)) / 1000


def import_ms() -> float:
    return float(python("-c", TIME_THE_IMPORT).stdout) * 1000


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=21)
    runs = parser.parse_args().runs
    if runs < 1:
        parser.error("--runs must be 1 or more")

    missed = False
    print(f"{'ms':<24}{'median':>8}{'least':>8}{'most':>8}{'target':>8}")
    for label, measure, target in (
        ("the hook, without vLLM", hook_ms, 3),
        ("import vllm_patches", import_ms, 150),
    ):
        measure()
        times = [measure() for _ in range(runs)]
        median = statistics.median(times)
        missed |= median >= target
        verdict = "met" if median < target else "MISSED"
        print(f"{label:<24}{median:>8.2f}{min(times):>8.2f}{max(times):>8.2f}{target:>8}  {verdict}")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
