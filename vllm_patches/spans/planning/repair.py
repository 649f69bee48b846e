"""Choosing what to repair: the spliced tokens that the question attends to most.

A probe computes the prompt with every span spliced whole, and measures how much attention the question pays
to each position. The best-scoring tokens then become the request's gaps.
"""

from collections.abc import Sequence
from typing import NamedTuple

from vllm_patches.spans.planning.intervals import Interval, count_tokens

# The question is taken to be the end of the text after the last span, and at most this long.
MAX_QUESTION_TOKENS = 64
# Tokens are chosen in windows of this size.
WINDOW = 4
# Each run is a row of the batch, and reads its whole context.
MAX_RUNS = 40
# The budget is this factor times the fourth root of the spans' tokens, but at most this share of them. What a
# question needs grows far more slowly than the prompt: 1,000 tokens get 160, and 16,000 get 320.
BUDGET_FACTOR, MAX_SHARE = 28.45, 0.2


class Probe(NamedTuple):
    """
    question_start: the tokens from here to the prompt's end are the question.
    candidates: where tokens may be chosen.
    budget: how many to choose, in at most `max_runs` runs.
    """

    question_start: int
    candidates: Sequence[Interval]
    budget: int
    max_runs: int = MAX_RUNS


def plan_probe(spans: Sequence[Interval], num_prompt_tokens: int, effort: float) -> Probe | None:
    """None if there is no question, or nothing to choose from.

    The first span is no candidate. No document precedes it, so its stored KV has missed the least.
    """
    if len(spans) < 2 or spans[-1][1] >= num_prompt_tokens:
        return None
    num_tokens = count_tokens(spans)
    budget = round(effort * min(BUDGET_FACTOR * num_tokens**0.25, MAX_SHARE * num_tokens))
    return Probe(max(spans[-1][1], num_prompt_tokens - MAX_QUESTION_TOKENS), spans[1:], budget)


def choose_gaps(probe: Probe, scores: Sequence[float]) -> list[Interval]:
    """The best windows within the budget, joined into runs. `scores` has one for each position."""
    import numpy as np

    starts = np.concatenate([np.arange(start, end, WINDOW) for start, end in probe.candidates])
    ends = np.concatenate([np.r_[start + WINDOW : end : WINDOW, end] for start, end in probe.candidates])
    totals = np.r_[0, np.cumsum(scores, dtype=np.float64)]
    best_first = np.argsort(totals[starts] - totals[ends], kind="stable")
    # Each run is in both maps: from its start to its end, and from its end to its start.
    by_start: dict[int, int] = {}
    by_end: dict[int, int] = {}
    left = probe.budget
    # Once there are enough runs only their neighbours qualify, and those far down the list are not worth it.
    for index in best_first[: 4 * probe.budget]:
        start, end = int(starts[index]), int(ends[index])
        if end - start > left:
            break
        if len(by_start) < probe.max_runs or start in by_end or end in by_start:
            left -= end - start
            start, end = by_end.pop(start, start), by_start.pop(end, end)
            by_start[start], by_end[end] = end, start
    return sorted(by_start.items())
