"""Choosing what to repair: each span's first tokens, and those that the question attends to.

A probe computes the prompt with the spans spliced whole. A position's score is the most attention that any of
the question's tokens pays it, in any head. Whatever scores well is repaired, so the scores set the budget.
"""

from collections.abc import Sequence
from typing import NamedTuple

from vllm_patches.spans.planning.intervals import Interval, clip, count_tokens, subtract

# A model notes where it is in a prompt at the start of each document. Stored spans all have the same note.
HEAD = 8
# A lone span behind no more than this, and before the question, has missed too little to need a probe.
SHORT_LEAD = 64
# A score spreads to its neighbours, since the answer reads more of a phrase than the question does.
_SPREAD = [0.7**before for before in range(12, 0, -1)] + [0.6**after for after in range(13)]
# The score that is worth repairing, for a question of 16 tokens. The best of more tokens is higher by chance.
_THRESHOLD, _GROWTH, _QUESTION_TOKENS = 0.028, 0.3, (16, 128)
# An echoed question scores lower, and at the full threshold it loses answers.
_THRESHOLD_SHARE_OF_ECHO = 0.7
# A model with more heads scores everything higher. So the threshold is at least the scores' sum over this,
# times the fourth root of their number, but never so high that it leaves out more than that share of the sum.
_SUM_OVER_THRESHOLD, _MOST_LEFT_OUT = 175, 0.4
# A question that needs more of the spliced tokens than this is computed exactly.
MAX_SHARE = 0.5
# What a question usually needs beside the heads, but at most this share. Costs are estimated with it.
_USUAL_TOKENS, _USUAL_SHARE = 180, 0.2
# Each run is a row of the batch, and reads its whole context. So runs that are close are joined.
MAX_RUNS, _LEAST_APART = 40, 4


class Asked(NamedTuple):
    """The prompt's own tokens from `start` on are the question. A probe computes `echo` just before them.

    With `ends_in_question`, enough of the user's words are among the former to make a question.
    """

    start: int
    echo: tuple[int, ...] = ()
    ends_in_question: bool = True


class Probe(NamedTuple):
    """
    question_start: the tokens from here to the prompt's end are the question. The first are `echo`, in the
        place of the prompt's own. Unless the prompt `ends_in_question`, they are what it asks.
    candidates: what the probe splices, among which the gaps are chosen.
    effort: scales how many tokens are chosen by their scores.
    max_runs: the most by which the gaps may add to the number of spliced stretches.
    """

    question_start: int
    candidates: Sequence[Interval]
    echo: tuple[int, ...] = ()
    ends_in_question: bool = True
    effort: float = 1.0
    max_runs: int = MAX_RUNS

    @property
    def usual_tokens(self) -> int:
        chosen = self.effort * min(_USUAL_TOKENS, _USUAL_SHARE * count_tokens(self.candidates))
        return count_tokens(heads(self.candidates)) + round(chosen)

    @property
    def most_tokens(self) -> int:
        return int(MAX_SHARE * count_tokens(self.candidates))


def heads(spans: Sequence[Interval]) -> list[Interval]:
    return [(start, min(start + HEAD, end)) for start, end in spans]


def plan_probe(spans: Sequence[Interval], asked: Asked, effort: float) -> Probe | None:
    """None if the heads will do. They do not depend on the question, so the next one is a prefix hit."""
    if len(spans) == 1 and spans[0][0] <= SHORT_LEAD and asked.ends_in_question:
        return None
    question_start = asked.start - len(asked.echo)
    return Probe(
        question_start, clip(spans, 1, max(question_start, 1)), asked.echo, asked.ends_in_question, effort
    )


def choose_gaps(probe: Probe, scores: Sequence[float]) -> list[Interval] | None:
    """`scores` has one for each position of the prompt. None if repair will not do."""
    import numpy as np

    is_open = np.zeros(len(scores), bool)
    for start, end in probe.candidates:
        is_open[start + HEAD : end] = True
    # Heads are left out, since they draw attention whatever is asked.
    reach = len(_SPREAD) // 2
    smooth = (
        np.convolve(np.where(is_open, scores, 0), np.divide(_SPREAD, sum(_SPREAD)))[reach:-reach] * is_open
    )
    num_asking = np.clip(len(scores) - probe.question_start, *_QUESTION_TOKENS)
    threshold = _THRESHOLD * (num_asking / _QUESTION_TOKENS[0]) ** _GROWTH
    threshold *= 1 if probe.ends_in_question else _THRESHOLD_SHARE_OF_ECHO
    best_first = np.argsort(-smooth, kind="stable")
    relative = smooth.sum() / (_SUM_OVER_THRESHOLD * max(np.count_nonzero(is_open), 1) ** 0.25)
    num_covering = np.searchsorted(smooth[best_first].cumsum(), (1 - _MOST_LEFT_OUT) * smooth.sum())
    count = min(np.count_nonzero(smooth > threshold), max(np.count_nonzero(smooth > relative), num_covering))
    is_open[best_first[: round(probe.effort * count)]] = False
    edges = np.flatnonzero(np.diff(is_open, prepend=False, append=False)).reshape(-1, 2).tolist()
    longest_first = sorted(((start, end) for start, end in edges), key=lambda one: one[0] - one[1])
    longest_first = longest_first[: len(probe.candidates) + probe.max_runs]
    kept = sorted((start, end) for start, end in longest_first if end - start >= _LEAST_APART)
    gaps = [gap for candidate in probe.candidates for gap in subtract(*candidate, kept)]
    return gaps if count_tokens(gaps) <= probe.most_tokens else None
