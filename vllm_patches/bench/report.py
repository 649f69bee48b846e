"""The results as a table, as JSON and as a plot."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vllm_patches.bench.measure import Row
from vllm_patches.bench.scores import Estimate

_LINES = {
    "right_answers": ("right answers", ".0%"),
    "answer_agreement": ("same answer as stock", ".0%"),
    "first_token_kl": ("first-token KL", ".3f"),
    "top_token_agreement": ("same top token", ".0%"),
    "answer_f1": ("answer F1", ".2f"),
    "tokens_recomputed": ("documents recomputed", ".0%"),
    "tokens_computed": ("warm prompt computed", ".0%"),
    "cold_seconds": ("first token, cold (s)", ".3f"),
    "warm_seconds": ("first token, warm (s)", ".3f"),
    "floor_seconds": ("  its floor (s)", ".3f"),
    "warm_speed_up": ("  speed-up", ".1f"),
    "requests_per_second": ("requests a second", ".2f"),
    "tokens_reused": ("  tokens reused", ".0%"),
}
_PANELS = ("right_answers", "answer_agreement", "first_token_kl", "tokens_recomputed")
# Where to plot stock vLLM, whose row has no comparison with itself.
_STOCK = {"answer_agreement": Estimate(1, None, None), "first_token_kl": Estimate(0, None, None)}


def cells(rows: Sequence[Row]) -> list[list[str]]:
    """A line for each measure, and a column for each of `rows`."""

    def cell(value: Estimate | None, style: str) -> str:
        if value is None:
            return "-"
        interval = "" if value.low is None else f" ({value.low:{style}}-{value.high:{style}})"
        return f"{value.mean:{style}}{interval}"

    lines = [["mean (95% interval)", *(row["name"] for row in rows)]]
    for key, (label, style) in _LINES.items():
        if any(row.get(key) for row in rows):
            lines.append([label, *(cell(row.get(key), style) for row in rows)])
    return lines


def write_json(path: Path, setup: dict[str, Any], rows: Sequence[Row]) -> None:
    results = [{key: v._asdict() if isinstance(v, Estimate) else v for key, v in row.items()} for row in rows]
    path.write_text(json.dumps({**setup, "results": results}, indent=2) + "\n")


def write_plot(path: Path, setup: dict[str, Any], rows: Sequence[Row]) -> None:
    """Each measure of quality against speed. The first row is stock vLLM's."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    keys = [key for key in _PANELS if any(row[key] for row in rows)]
    figure = Figure(figsize=(8.4, 6.4), dpi=110, layout="constrained")
    for panel, key in enumerate(keys, 1):
        axes = figure.add_subplot(2, 2, panel)
        for number, row in enumerate(rows):
            x, y = row["warm_speed_up"], row[key] or _STOCK[key]
            x_error, y_error = (
                [[0 if end is None else abs(v.mean - end)] for end in (v.low, v.high)] for v in (x, y)
            )
            colour = f"C{number - 1}" if number else "black"
            style = {"color": colour, "capsize": 3, "clip_on": False, "label": row["name"]}
            axes.errorbar(x.mean, y.mean, y_error, x_error, "o", **style)
        label, number_format = _LINES[key]
        axes.margins(0.12)
        axes.set(xlabel="speed-up of the first token, warm", ylabel=label, xlim=(0, None), ylim=(0, None))
        if number_format.endswith("%"):
            axes.set_ylim(0, 1.05)
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    questions = f"{setup['questions']} questions ({setup['timed']} timed)"
    title = f"{Path(setup['model']).name} on {setup['device']}, {setup['data']}, {questions}, 95% intervals"
    figure.suptitle(title, fontsize=10)
    figure.savefig(path)
