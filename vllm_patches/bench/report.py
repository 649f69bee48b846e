"""The results as a table, as JSON and as a plot."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vllm_patches.bench.measure import Row, name
from vllm_patches.bench.scores import Estimate

_LINES = {
    "cold_seconds": ("first token, cold (s)", ".3f"),
    "warm_seconds": ("first token, warm (s)", ".3f"),
    "floor_seconds": ("  its floor (s)", ".3f"),
    "warm_speed_up": ("  speed-up", ".1f"),
    "requests_per_second": ("requests a second", ".2f"),
    "tokens_reused": ("  tokens reused", ".0%"),
    "first_token_kl": ("first-token KL", ".3f"),
    "top_token_agreement": ("same top token", ".0%"),
    "answer_f1": ("answer F1", ".2f"),
}


def table(rows: Sequence[Row]) -> str:
    def cell(value: Estimate | None, style: str) -> str:
        if value is None:
            return "-"
        interval = "" if value.low is None else f" ({value.low:{style}}-{value.high:{style}})"
        return f"{value.mean:{style}}{interval}"

    lines = [["mean (95% interval)", *(name(row["gap"]) for row in rows)]]
    lines += [[label, *(cell(row[key], style) for row in rows)] for key, (label, style) in _LINES.items()]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def write_json(path: Path, setup: dict[str, Any], rows: Sequence[Row]) -> None:
    results = [{key: v._asdict() if isinstance(v, Estimate) else v for key, v in row.items()} for row in rows]
    path.write_text(json.dumps({**setup, "results": results}, indent=2) + "\n")


def write_plot(path: Path, setup: dict[str, Any], rows: Sequence[Row]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.8), dpi=110, layout="constrained")
    axes = figure.subplots()
    for row in rows:
        x, y = row["warm_speed_up"], row["first_token_kl"] or Estimate(0, 0, 0)
        x_error, y_error = (
            [[0 if end is None else abs(v.mean - end)] for end in (v.low, v.high)] for v in (x, y)
        )
        colour = "dimgrey" if row["gap"] is None else "tab:blue"
        axes.errorbar(x.mean, y.mean, y_error, x_error, "o", color=colour, capsize=3, clip_on=False)
        axes.annotate(name(row["gap"]), (x.mean, y.mean), (6, 6), textcoords="offset points")
    axes.margins(0.12)
    axes.set(xlabel="speed-up of the first token, warm", ylabel="first-token KL (lower is better)")
    axes.set(xlim=(0, None), ylim=(0, None))
    model = Path(setup["model"]).name
    questions = f"{setup['questions']} questions ({setup['timed']} timed)"
    axes.set_title(f"{model} on {setup['device']}, {questions}, 95% intervals", fontsize=10)
    axes.grid(alpha=0.3)
    figure.savefig(path)
