"""Choosing what to repair: each span's first tokens, and those that the question attends to.

A probe computes the prompt with the spans spliced whole. A position's score is the most attention that any of
the question's tokens pays it, in any head. Whatever scores well is repaired, so the scores set the budget.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from vllm_patches.spans.planning.intervals import Interval, clip, count_tokens, difference, union

if TYPE_CHECKING:
    from numpy import ndarray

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
# What a follow-up usually repairs in the spans of earlier turns.
USUAL_IN_A_FOLLOW_UP = 58
# Each run is a row of the batch, and reads its whole context. So runs that are close are joined.
MAX_RUNS, _LEAST_APART = 40, 4
# What attention counts for, from the middle of a long question. That may be what is asked, or a document.
WEIGHT_OF_MIDDLE = 0.5
# In an earlier turn's spans, a run needs this many times the threshold: at its edges, and at its best.
_EDGE, _CLEARLY = 2, 4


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
    texts: long ordinary text between the candidates. The probe computes it, and gaps are chosen in it too.
    lead_in: each gap that is chosen by its scores starts this much earlier.
    """

    question_start: int
    candidates: Sequence[Interval]
    echo: tuple[int, ...] = ()
    ends_in_question: bool = True
    effort: float = 1.0
    max_runs: int = MAX_RUNS
    texts: Sequence[Interval] = ()
    lead_in: int = 0

    @property
    def stretches(self) -> list[Interval]:
        return sorted([*self.candidates, *self.texts])

    @property
    def usual_tokens(self) -> int:
        chosen = self.effort * min(_USUAL_TOKENS, _USUAL_SHARE * count_tokens(self.stretches))
        return count_tokens(heads(self.stretches)) + round(chosen)

    @property
    def most_tokens(self) -> int:
        return int(MAX_SHARE * count_tokens(self.stretches))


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


def choose_gaps(
    probe: Probe,
    scores: Sequence[float],
    earlier: Sequence[Interval] = (),
    unrepaired: Sequence[Interval] = (),
) -> list[Interval] | None:
    """`scores` has one for each position up to the question's end. None if repair will not do.

    `earlier` are the stretches of a conversation's earlier turns, and `unrepaired` is what is left of them.
    """
    import numpy as np

    own = probe.stretches
    # Heads are left out, since they draw attention whatever is asked.
    is_open = _mask(difference([*earlier, *own], heads([*earlier, *own])), len(scores))
    smooth = _smoothed(scores, is_open)
    best_first = np.argsort(-smooth, kind="stable")
    count = round(probe.effort * _count(probe, smooth[best_first], int(is_open.sum())))
    is_open[np.maximum(best_first[:count, None] - np.arange(probe.lead_in + 1), 0)] = False
    longest_first = sorted(_runs(is_open & _mask(own, len(scores))), key=lambda one: one[0] - one[1])
    longest_first = longest_first[: len(own) + probe.max_runs]
    gaps = difference(
        own, sorted((start, end) for start, end in longest_first if end - start >= _LEAST_APART)
    )
    if count_tokens(gaps) > probe.most_tokens:
        if not earlier:
            return None
        gaps = own
    threshold = smooth[best_first[min(count, len(scores) - 1)]]
    return [*_still_lacking(scores, unrepaired, threshold, probe.max_runs), *gaps]


def _count(probe: Probe, best_first: "ndarray", num_open: int) -> int:
    """How many of these scores are worth repairing."""
    num_asking = min(max(len(best_first) - probe.question_start, _QUESTION_TOKENS[0]), _QUESTION_TOKENS[1])
    threshold = _THRESHOLD * (num_asking / _QUESTION_TOKENS[0]) ** _GROWTH
    threshold *= 1 if probe.ends_in_question else _THRESHOLD_SHARE_OF_ECHO
    relative = best_first.sum() / (_SUM_OVER_THRESHOLD * max(num_open, 1) ** 0.25)
    num_covering = best_first.cumsum().searchsorted((1 - _MOST_LEFT_OUT) * best_first.sum())
    return int(min((best_first > threshold).sum(), max((best_first > relative).sum(), num_covering)))


def _still_lacking(
    scores: Sequence[float], unrepaired: Sequence[Interval], threshold: float, max_runs: int
) -> list[Interval]:
    if not unrepaired:
        return []
    smooth = _smoothed(scores, _mask(unrepaired, len(scores)))
    peaks = [(smooth[start:end].max(), (start, end)) for start, end in _runs(smooth > _EDGE * threshold)]
    runs = sorted(run for peak, run in sorted(peaks)[-max_runs:] if peak > _CLEARLY * threshold)
    slivers = [(start, end) for start, end in difference(unrepaired, runs) if end - start < _LEAST_APART]
    return union(runs, slivers) if runs else []


def _smoothed(scores: Sequence[float], is_open: "ndarray") -> "ndarray":
    import numpy as np

    reach = len(_SPREAD) // 2
    return np.convolve(np.where(is_open, scores, 0), np.divide(_SPREAD, sum(_SPREAD)))[reach:-reach] * is_open


def _mask(intervals: Sequence[Interval], length: int) -> "ndarray":
    import numpy as np

    mask = np.zeros(length, bool)
    for start, end in intervals:
        mask[start:end] = True
    return mask


def _runs(mask: "ndarray") -> list[Interval]:
    import numpy as np

    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).tolist()
    return [(start, end) for start, end in edges]
