"""Which rank a prompt goes to.

Each API server remembers only what it has sent itself. So a conversation also has a home, which all of them
work out alike, and leaves it only for a rank that has much more of it.
"""

from array import array
from collections import deque
from collections.abc import Sequence
from hashlib import sha256
from typing import NamedTuple

from cachetools import LRUCache

_CHUNK, _REMEMBERED_PIECES = 128, 1 << 15
# Of the prompt: how much more another rank must have than the home.
_LEAST_ADVANTAGE = 0.25
# A rank may have this many more requests under way than the idlest, and this multiple of them.
_MORE_LOAD, _TIMES_THE_LOAD = 4, 1.25
# Of the latest requests, a rank may have this multiple of an even share, and this many more.
_LATEST, _TIMES_THE_SHARE, _MORE_REQUESTS = 512, 1.2, 6
# A conversation that has this many of the very latest is hot, and keeps to a closer share of those.
_HOT, _VERY_LATEST, _TIMES_THE_SHARE_IF_HOT = 12, 64, 1.15


class Prompt(NamedTuple):
    """`key` is the same for each turn of a conversation. `pieces` are what a rank can have of it, by hash."""

    key: bytes
    pieces: dict[int, int]
    length: int


def describe(tenant: bytes, tokens: Sequence[int], spans: Sequence[tuple[int, int]], key: bytes) -> Prompt:
    packed, size, pieces, chained = array("i", tokens).tobytes(), 4 * _CHUNK, {}, hash(tenant)
    for end in range(size, len(packed) + 1, size):
        pieces[chained := hash((chained, packed[end - size : end]))] = _CHUNK
    for start, end in spans:
        pieces[hash((tenant, packed[4 * start : 4 * end]))] = end - start
    return Prompt(tenant + key, pieces, len(tokens))


class Ranks:
    def __init__(self, count: int) -> None:
        self.count = count
        self._sent: list[LRUCache[int, bool]] = [LRUCache(_REMEMBERED_PIECES) for _ in range(count)]
        self._latest: deque[int] = deque(maxlen=_LATEST)
        self._very_latest_keys: deque[int] = deque(maxlen=_VERY_LATEST)

    def choose(self, prompt: Prompt, loads: Sequence[float]) -> int | None:
        """None leaves it to vLLM."""
        home = int.from_bytes(sha256(prompt.key).digest()[:8], "big") % self.count
        worth = [sum(size for piece, size in prompt.pieces.items() if piece in sent) for sent in self._sent]
        worth[home] += round(_LEAST_ADVANTAGE * prompt.length) + 1
        most_load = _TIMES_THE_LOAD * min(loads) + _MORE_LOAD
        most_requests = _TIMES_THE_SHARE * len(self._latest) / self.count + _MORE_REQUESTS
        best_first = sorted(range(self.count), key=lambda rank: (-worth[rank], loads[rank]))
        if self._very_latest_keys.count(hash(prompt.key)) >= _HOT:
            ranks = list(self._latest)[-_VERY_LATEST:]
            most = _TIMES_THE_SHARE_IF_HOT * len(ranks) / self.count
            best_first = [rank for rank in best_first if ranks.count(rank) <= most]
        fitting = (
            rank
            for rank in best_first
            if loads[rank] <= most_load and self._latest.count(rank) <= most_requests
        )
        return next(fitting, None)

    def sent(self, prompt: Prompt, rank: int) -> None:
        self._sent[rank].update(dict.fromkeys(prompt.pieces, True))
        self._latest.append(rank)
        self._very_latest_keys.append(hash(prompt.key))
