"""The latest prompts, and the passages that were found in them, in a fixed amount of memory.

Prompts are written into a ring. A table leads from a window's fingerprint to the place where that window was
last written. It is only a hint: a match is made by comparing the owner and then the tokens themselves.
"""

import itertools
from collections.abc import Sequence
from hashlib import sha256
from typing import NamedTuple

import numpy as np

from vllm_patches.spans.features.discovery.fingerprints import WINDOW

CAPACITY = 1 << 23
# Each prompt starts on a page of its own, and each page has one owner.
_PAGE = 64
# Of a prefix that is in the ring already, this much is written again, since a document may begin in it.
_CONTEXT = 1024
# Ends each prompt in the ring, and stands for the tokens of images. No prompt has it.
_NOTHING = -1
# One window in this many is entered in the table, chosen by its fingerprint.
_SAMPLING = np.uint64(4)
# Two texts that have parted go on alike if they agree again on this many tokens.
_RESUMED = 12
# Flags on the first and the last token of a passage.
_STARTS, _ENDS, _FIRM_START, _FIRM_END = 1, 2, 4, 8
# Bounds on the search, so that it is linear whatever a prompt holds: each token of a prompt allows this many
# to be compared, and each attempt at a match counts as comparing that many.
_COMPARISONS_PER_TOKEN, _COMPARISONS_PER_ATTEMPT = 24, 1024


class Passage(NamedTuple):
    """Tokens [start, end) of a prompt. An edge is firm once it is known to be the edge of a document."""

    start: int
    end: int
    firm_start: bool = False
    firm_end: bool = False


class Match(NamedTuple):
    """Tokens [start, end) of a prompt are in the ring too, `shift` places further on.

    resumes: whether, after a few tokens that differ, the two texts go on alike.
    """

    start: int
    end: int
    shift: int
    resumes: bool


class History:
    def __init__(self, capacity: int = CAPACITY) -> None:
        self._tokens = np.zeros(capacity, np.int32)
        self._flags = np.zeros(capacity, np.uint8)
        self._owners = np.zeros(capacity // _PAGE, "V32")
        # The upper half of an entry is that of a fingerprint, and the lower half a place in the ring.
        self._table = np.zeros(capacity // 2, np.uint64)
        self._next = 0

    def add(
        self, tenant: bytes, tokens: np.ndarray, windows: np.ndarray, passages: Sequence[Passage], new: int
    ) -> None:
        """`windows` are the fingerprints of `tokens`. Those before `new` came with an earlier prompt.

        What does not fit in the ring is left out.
        """
        skipped = max(new - _CONTEXT, 0)
        tokens = tokens[skipped : skipped + len(self._tokens) - 1]
        size = (len(tokens) // _PAGE + 1) * _PAGE
        first = self._next if self._next + size <= len(self._tokens) else 0
        self._next = end = first + size
        self._tokens[first:end], self._flags[first:end] = _NOTHING, 0
        self._tokens[first : first + len(tokens)] = np.maximum(tokens, _NOTHING)
        self._owners[first // _PAGE : end // _PAGE] = np.void(sha256(tenant).digest())
        for passage in passages:
            if skipped <= passage.start and passage.end <= skipped + len(tokens):
                self._flags[first + passage.start - skipped] = _STARTS | _FIRM_START * passage.firm_start
                self._flags[first + passage.end - skipped - 1] = _ENDS | _FIRM_END * passage.firm_end
        starts, slots, checks = self._sampled(windows[new : max(skipped + len(tokens) - WINDOW + 1, 0)])
        self._table[slots] = checks | (first + new - skipped + starts).astype(np.uint64)

    def matches(self, tenant: bytes, tokens: np.ndarray, windows: np.ndarray, first: int) -> list[Match]:
        """The repeats that have a window from `first` on, by their start. They may overlap.

        Text that the prompt also has before `first` is a conversation quoting itself, and does not count.
        """
        starts, slots, checks = self._sampled(windows)
        places = self._table[slots] ^ checks
        is_hint = (places < len(self._tokens)) & (starts >= first)
        if first >= WINDOW and is_hint.any():
            is_hint[is_hint] = ~np.isin(windows[starts[is_hint]], windows[starts[starts <= first - WINDOW]])
        # Where one token repeats, all windows point to the last of the earlier ones.
        is_hint[:-1] &= places[:-1] != places[1:]
        starts = starts[is_hint]
        shifts = places[is_hint].astype(np.int64) - starts
        # Of hints in a row that point along the same earlier text, the first and the last will do.
        is_inner = np.zeros(len(starts), bool)
        is_inner[1:-1] = (shifts[1:-1] == shifts[:-2]) & (shifts[1:-1] == shifts[2:])
        is_inner[1:-1] &= starts[2:] - starts[:-2] < WINDOW
        hints = zip(starts[~is_inner].tolist(), shifts[~is_inner].tolist(), strict=True)
        owner, found = sha256(tenant).digest(), []
        reached: dict[int, int] = {}
        # The allowance grows along the prompt, so that repetitive text cannot use up that of the rest.
        spent = -64 * _COMPARISONS_PER_ATTEMPT
        for start, shift in hints:
            if start < reached.get(shift, 0) or spent > _COMPARISONS_PER_TOKEN * start:
                continue
            spent += _COMPARISONS_PER_ATTEMPT
            place = start + shift
            if self._owners[place // _PAGE].tobytes() == owner:
                end = start + _common_length(tokens[start:], self._tokens[place:])
                if end - start >= WINDOW:
                    start -= _common_length(tokens[:start][::-1], self._tokens[:place][::-1])
                    found.append(Match(start, end, shift, self._has_nearby(end + shift, tokens[end:])))
                    reached[shift], spent = end, spent + end - start
        return sorted(found)

    def passages_in(self, match: Match) -> list[Passage]:
        """The passages of the earlier prompt that the match holds whole, at their places in the new one."""
        flags = self._flags[match.start + match.shift : match.end + match.shift]
        places = np.flatnonzero(flags)
        edges = list(zip((match.start + places).tolist(), flags[places].tolist(), strict=True))
        return [
            Passage(start, last + 1, bool(opening & _FIRM_START), bool(closing & _FIRM_END))
            for (start, opening), (last, closing) in itertools.pairwise(edges)
            if opening & _STARTS and closing & _ENDS
        ]

    def _has_nearby(self, place: int, rest: np.ndarray) -> bool:
        """Whether the earlier prompt has, soon after `place`, the tokens that come early in `rest`."""
        wanted, nearby = rest[WINDOW : WINDOW + _RESUMED], self._tokens[place : place + 3 * WINDOW]
        # The next prompt in the ring may be another tenant's.
        own = nearby[: np.append(nearby, _NOTHING).argmin()]
        return len(wanted) == _RESUMED and wanted.tobytes() in own.tobytes()

    def _sampled(self, windows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Where the sampled windows start, their slots in the table, and their entries' upper halves."""
        starts = np.flatnonzero(windows % _SAMPLING == 0)
        sampled = windows[starts]
        slots = (sampled // _SAMPLING % np.uint64(len(self._table))).astype(np.int64)
        return starts, slots, sampled & np.uint64(0xFFFFFFFF << 32)


def _common_length(one: np.ndarray, other: np.ndarray) -> int:
    """The work is in proportion to the result, not to the arrays."""
    limit, done, step = min(len(one), len(other)), 0, 512
    while done < limit:
        end = min(done + step, limit)
        differs = one[done:end] != other[done:end]
        if differs[first := int(differs.argmax())]:
            return done + first
        done, step = end, 2 * step
    return limit
