"""Judging an answer, from the log-probabilities that spliced and exact KV gave at each of its positions."""

import math
from array import array
from collections.abc import Iterable
from dataclasses import dataclass

from vllm_patches.spans.features.audit.labels import Decoding

# How many of the likeliest tokens are compared at each position.
NUM_TOP_TOKENS = 20
# Probabilities in float32 do not add up more exactly than this.
_LEAST_REST = 1e-6


@dataclass(frozen=True)
class Sampling:
    """A request's sampling parameters. A `top_k` below 1 keeps every token."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    is_adjusted: bool = False
    is_structured: bool = False

    @property
    def decoding(self) -> Decoding:
        if self.is_structured:
            return Decoding.STRUCTURED
        if self.is_adjusted:
            return Decoding.ADJUSTED
        return Decoding.GREEDY if self.temperature == 0 or self.top_k == 1 else Decoding.SAMPLED


class Scores:
    """The model's log-probabilities at one position: of the answer's token, and then of the likeliest."""

    __slots__ = ("logprobs", "tokens")

    def __init__(self, tokens: Iterable[int], logprobs: Iterable[float]) -> None:
        self.tokens, self.logprobs = array("i", tokens), array("f", logprobs)

    def by_token(self) -> dict[int, float]:
        return dict(zip(self.tokens, self.logprobs, strict=True))


@dataclass
class Verdict:
    """Of an answer so far. `same` is the chance that exact computation would have given it too."""

    sampling: Sampling
    same: float = 1.0
    num_tokens: int = 0
    divergence: float = 0.0

    def add(self, spliced: Scores, exact: Scores) -> None:
        token, by_spliced, by_exact = spliced.tokens[0], spliced.by_token(), exact.by_token()
        if self.sampling.is_structured:
            # The prefill knows no grammar, so both sides are narrowed to tokens that it is known to allow.
            allowed = [one for one in by_exact if by_spliced.get(one, -math.inf) > -math.inf] or [token]
            by_spliced, by_exact = _given(allowed, by_spliced), _given(allowed, by_exact)
        self.num_tokens += 1
        self.divergence += divergence(by_exact, by_spliced)
        decoding = self.sampling.decoding
        if decoding is Decoding.GREEDY:
            self.same *= token in _likeliest(by_exact)
        elif decoding is not Decoding.SAMPLED:
            self.same *= not _likeliest(by_spliced).isdisjoint(_likeliest(by_exact))
        else:
            # Two samplers that share their random draws as far as possible keep a token with this chance.
            drawn, wanted = (chance(token, one, self.sampling) for one in (by_spliced, by_exact))
            self.same *= wanted / drawn if wanted < drawn else 1.0


def divergence(exact: dict[int, float], spliced: dict[int, float]) -> float:
    """KL(exact ‖ spliced), with every token that is not in both counted as one. That can only lower it."""
    pairs = [(exact[token], spliced[token]) for token in exact.keys() & spliced.keys()]
    rest = [math.log(max(1 - sum(map(math.exp, side)), _LEAST_REST)) for side in zip(*pairs, strict=True)]
    terms = [*pairs, (rest[0], rest[1])]
    return max(sum(math.exp(p) * (p - q) for p, q in terms if min(p, q) > -math.inf), 0.0)


def chance(token: int, logprobs: dict[int, float], sampling: Sampling) -> float:
    """That vLLM's sampler draws the token. It applies the temperature, min_p, top_k and top_p in turn."""
    ordered = sorted(logprobs.values(), reverse=True)

    def weight(logprob: float) -> float:
        return math.exp((logprob - ordered[0]) / sampling.temperature)

    top = ordered[:NUM_TOP_TOKENS]
    kept, own = [weight(logprob) for logprob in top], weight(logprobs[token])
    # The unlisted tokens are taken to be as few as they can be: each as likely as the last listed one.
    last = math.exp(top[-1])
    num_unlisted = max(1 - sum(map(math.exp, top)), 0.0) / last if last else 0.0
    if kept[-1] < sampling.min_p:
        kept, num_unlisted = [one for one in kept if one >= sampling.min_p], 0.0
    if sampling.top_k > 0:
        kept = kept[: sampling.top_k]
        num_unlisted = min(num_unlisted, sampling.top_k - len(kept))
    nucleus, total = sampling.top_p * (sum(kept) + num_unlisted * kept[-1]), 0.0
    for one in kept:
        total += one
        if total >= nucleus:
            return own / total if own >= one else 0.0
    return own / nucleus if own >= sampling.min_p else 0.0


def _given(tokens: list[int], logprobs: dict[int, float]) -> dict[int, float]:
    """The distribution on condition that the token is one of these."""
    best = max(logprobs[token] for token in tokens)
    total = best + math.log(sum(math.exp(logprobs[token] - best) for token in tokens))
    return {token: logprobs[token] - total for token in tokens}


def _likeliest(logprobs: dict[int, float]) -> set[int]:
    best = max(logprobs.values())
    return {token for token, logprob in logprobs.items() if logprob == best}
