"""How far apart two answers are."""

from collections.abc import Mapping, Sequence
from statistics import fmean

# The likeliest first tokens for a prompt, with their log-probabilities.
Answer = Mapping[str, float]


def distance(these: Sequence[Answer], those: Sequence[Answer]) -> float:
    """The mean difference in log-probability, over pairs of answers and the tokens that either one lists."""
    return fmean(_between(one, other) for one, other in zip(these, those, strict=True))


def _between(one: Answer, other: Answer) -> float:
    # A token that is not listed counts as the least likely one that is. So when rounding swaps the last
    # token of a list for the next, the distance moves by no more than that rounding.
    lowest, other_lowest = min(one.values()), min(other.values())
    return fmean(abs(one.get(token, lowest) - other.get(token, other_lowest)) for token in {*one, *other})
