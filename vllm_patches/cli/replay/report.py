"""What `replay` found, as text and as JSON."""

import itertools
import statistics
import textwrap
from collections import Counter
from collections.abc import Sequence
from typing import Any

from vllm_patches.cli.replay.sending import Comparison
from vllm_patches.records import escaped
from vllm_patches.traffic.log import Skipped

_COLUMN = 52


def as_json(found: Sequence[Comparison], skipped: Skipped) -> dict[str, Any]:
    seconds = {side: sorted(getattr(one, side).seconds for one in found) for side in ("spliced", "exact")}
    outcomes = [one.spliced.outcome for one in found if one.spliced.outcome]
    return {
        "requests": len(found),
        "approximate": sum(one["approximate"] for one in outcomes) if outcomes else None,
        "ran_exactly": dict(Counter(str(one["reason"]) for one in outcomes if not one["approximate"])),
        "first_token_seconds": {
            side: {
                "median": statistics.median(times),
                "p90": times[len(times) * 9 // 10],
                "mean": statistics.mean(times),
            }
            for side, times in seconds.items()
        },
        "answers_that_differ": [
            {"line": one.line, "spliced": one.spliced.answer, "exact": one.exact.answer}
            for one in found
            if one.spliced.answer != one.exact.answer
        ],
        "exact_runs_that_differ": sum(one.exact.answer != one.exact_again.answer for one in found),
        "skipped": skipped.as_json(),
    }


def as_text(found: Sequence[Comparison], skipped: Skipped) -> str:
    report, lines = as_json(found, skipped), list[str]()
    for one in report["answers_that_differ"]:
        lines.append(f"Line {one['line']}, with spans".ljust(_COLUMN) + " | Without")
        columns = (textwrap.wrap(escaped(one[side]), _COLUMN) for side in ("spliced", "exact"))
        lines += [*(f"{a:{_COLUMN}} | {b}" for a, b in itertools.zip_longest(*columns, fillvalue="")), ""]
    lines += [
        f"{len(found)} requests were sent, from an empty cache.",
        *skipped,
        _what_was_spliced(report),
        "",
    ]
    lines.append(f"{'First token':16}{'Median':>10}{'90%':>10}{'Mean':>10}")
    for name, times in zip(("With spans", "Without"), report["first_token_seconds"].values(), strict=True):
        lines.append(f"{name:16}" + "".join(f"{1000 * one:7.0f} ms" for one in times.values()))
    differ, by_chance = len(report["answers_that_differ"]), report["exact_runs_that_differ"]
    lines += ["", f"Answers that differ: {differ} with spans, and {by_chance} between two exact runs."]
    return "\n".join(lines)


def _what_was_spliced(report: dict[str, Any]) -> str:
    if report["approximate"] is None:
        return "The server does not say what it spliced. Start it with --enable-prompt-tokens-details."
    reasons = ", ".join(f"{count} as {escaped(reason)}" for reason, count in report["ran_exactly"].items())
    exact = f" These ran exactly, for reasons that docs/span-cache-support.md explains: {reasons}."
    if not report["approximate"]:
        return f"None was spliced, so the figures below say nothing of spans. Try more --requests.{exact}"
    return f"Spliced: {report['approximate']}." + exact * bool(reasons)
