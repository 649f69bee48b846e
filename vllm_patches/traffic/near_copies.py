"""Spans that would be reused but for a small part that changes, such as a timestamp or a rank."""

from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

from cachetools import LRUCache

# A change in one place leaves one of a span's ends as it was.
_END, _MOST_CHANGED, _MOST_EXAMPLES, _REMEMBERED_TOKENS, _CONTEXT = 24, 0.2, 3, 1 << 22, 3


class Example(NamedTuple):
    lines: tuple[int, int]
    texts: tuple[str, str]


class NearCopies:
    def __init__(self, decode: Callable[[list[int]], str]) -> None:
        self._decode, self.count, self.num_tokens = decode, 0, 0
        self.examples: list[Example] = []
        self._by_end: LRUCache[int, tuple[int, array[int]]] = LRUCache(
            _REMEMBERED_TOKENS, lambda one: len(one[1])
        )
        self._whole: LRUCache[int, bool] = LRUCache(1 << 16)

    def see(self, line: int, span: Sequence[int]) -> None:
        tokens = array("i", span)
        if not 2 * _END <= len(tokens) <= _REMEMBERED_TOKENS or self._whole.get(
            whole := hash(tokens.tobytes())
        ):
            return
        self._whole[whole], keys = True, [hash(tokens[:_END].tobytes()), hash(tokens[-_END:].tobytes())]
        any(self._compare(*earlier, line, tokens) for earlier in filter(None, map(self._by_end.get, keys)))
        self._by_end.update(dict.fromkeys(keys, (line, tokens)))

    def _compare(self, earlier_line: int, earlier: Sequence[int], line: int, tokens: Sequence[int]) -> bool:
        pair = [list(earlier), list(tokens)]
        first = _num_common(*pair)
        last = _num_common(*(one[first:][::-1] for one in pair))
        if len(tokens) - first - last > _MOST_CHANGED * len(tokens):
            return False
        self.count, self.num_tokens = self.count + 1, self.num_tokens + len(tokens)
        if len(self.examples) < _MOST_EXAMPLES:
            old, new = (
                self._decode(one[max(first - _CONTEXT, 0) : len(one) - last + _CONTEXT])[:60] for one in pair
            )
            self.examples.append(Example((earlier_line, line), (old, new)))
        return True


def _num_common(one: Sequence[int], other: Sequence[int]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))
