"""The arithmetic of the comparison."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Estimate(NamedTuple):
    """A mean, and its 95% interval. One value gives no interval."""

    mean: float
    low: float | None
    high: float | None


def estimate(values: Sequence[float], per: Sequence[float] | None = None) -> Estimate | None:
    """sum(values) / sum(per), with a percentile bootstrap over the pairs. None if there are no values."""
    if not values:
        return None
    top, bottom = np.array(values, float), np.ones(len(values)) if per is None else np.array(per, float)
    if len(top) == 1:
        return Estimate(float(top[0] / bottom[0]), None, None)
    rng = np.random.default_rng(0)
    resampled = [
        top[picks].sum() / bottom[picks].sum()
        for picks in (rng.integers(len(top), size=len(top)) for _ in range(2000))
    ]
    low, high = np.percentile(resampled, [2.5, 97.5])
    return Estimate(float(top.sum() / bottom.sum()), float(low), float(high))


def kl(exact: Any, approximate: Any) -> float:
    """KL(exact || approximate) in nats, from log-probabilities over the whole vocabulary."""
    possible = np.isfinite(exact)
    exact, approximate = exact[possible].astype(float), approximate[possible].astype(float)
    return max(float(np.sum(np.exp(exact) * (exact - approximate))), 0.0)


def f1(answer: str, references: Sequence[str]) -> float:
    """As in SQuAD: the overlap of words with the closest reference, less case, punctuation and articles."""
    given = _words(answer)
    scores = [
        2 * (given & expected).total() / (given.total() + expected.total()) if given or expected else 1.0
        for expected in map(_words, references)
    ]
    return max(scores)


def is_right(answer: str, references: Sequence[str], wrong: Sequence[str] = ()) -> bool:
    """Whether the answer contains a reference and nothing in `wrong`, after SQuAD's normalisation."""
    given = _normalised(answer)

    def is_given(text: str) -> bool:
        # A reference such as "A" is normalised to nothing, which every answer would contain.
        if not (wanted := _normalised(text)):
            return text.strip().lower() == answer.strip().rstrip(".").lower()
        # Not \b, which would find nothing in scripts that are written without spaces.
        return bool(re.search(rf"(?<![a-z0-9]){re.escape(wanted)}(?![a-z0-9])", given))

    return any(map(is_given, references)) and not any(map(is_given, wrong))


def _words(text: str) -> Counter[str]:
    return Counter(_normalised(text).split())


def _normalised(text: str) -> str:
    bare = text.lower().translate(str.maketrans("", "", string.punctuation))
    return " ".join(re.sub(r"\b(a|an|the)\b", " ", bare).split())
