"""Documents that were loaded ahead of any request. They are found at first sight, with their own edges."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vllm_patches.spans.features.discovery import fingerprints
from vllm_patches.spans.features.discovery.boundaries import Vocabulary, is_whole
from vllm_patches.spans.prompt.markers import Marked

# How many tokens at either end of a document may change when other text is put beside it.
_EDGE = 4
MIN_TOKENS = fingerprints.WINDOW + 2 * _EDGE
# A document is charged this many tokens more, for the objects that hold it.
_OVERHEAD = 128
# Each token of a prompt allows this many to be compared in vain, and each attempt counts as that many more.
_COMPARISONS_PER_TOKEN, _COMPARISONS_PER_ATTEMPT = 16, 1024


class _Document(NamedTuple):
    """It is looked for by the window that starts at `offset`, whose fingerprint is `window`."""

    tenant: bytes
    packed: bytes
    offset: int
    window: int

    @property
    def tokens(self) -> np.ndarray:
        return np.frombuffer(self.packed, np.int32)


class Taught:
    """Beyond `capacity` tokens, the documents that have gone unused the longest are forgotten."""

    def __init__(self, vocabulary: Vocabulary, capacity: int) -> None:
        self._vocabulary, self._room = vocabulary, capacity
        self._documents: OrderedDict[tuple[bytes, bytes], _Document] = OrderedDict()
        self._by_window: dict[int, list[_Document]] = {}

    def add(self, tenant: bytes, tokens: Sequence[int]) -> None:
        if len(tokens) < MIN_TOKENS:
            return
        self.remove(tenant, tokens)
        array = np.array(tokens, np.int32)
        windows = fingerprints.of_windows(array[_EDGE:-_EDGE], tenant)
        # A window that no other document uses, and that this one has only once, costs the fewest comparisons.
        distinct, firsts, counts = np.unique(windows, return_index=True, return_counts=True)
        crowding = counts + [len(self._by_window.get(window, ())) for window in distinct.tolist()]
        best = crowding.argmin()
        document = _Document(tenant, array.tobytes(), _EDGE + int(firsts[best]), int(distinct[best]))
        self._documents[tenant, document.packed] = document
        self._by_window.setdefault(document.window, []).append(document)
        self._room -= len(tokens) + _OVERHEAD
        while self._room < 0:
            self._drop(next(iter(self._documents.values())))

    def remove(self, tenant: bytes, tokens: Sequence[int]) -> None:
        if document := self._documents.get((tenant, np.array(tokens, np.int32).tobytes())):
            self._drop(document)

    def find(self, tenant: bytes, tokens: np.ndarray, windows: np.ndarray) -> list[Marked]:
        """In order and without overlap. Of two that overlap, the longer is taken."""
        found: list[Marked] = []
        listed = windows.tolist() if self._by_window else []
        spent = -64 * _COMPARISONS_PER_ATTEMPT
        for place in [place for place, window in enumerate(listed) if window in self._by_window]:
            for document in self._by_window[listed[place]]:
                if spent > _COMPARISONS_PER_TOKEN * place:
                    break
                spent += _COMPARISONS_PER_ATTEMPT + len(document.tokens)
                if document.tenant == tenant and (span := self._span(document, tokens, place)):
                    self._documents.move_to_end((tenant, document.packed))
                    while found and span.start < found[-1].end and _length(found[-1]) < _length(span):
                        found.pop()
                    if not found or found[-1].end <= span.start:
                        found.append(span)
        return found

    def _span(self, document: _Document, prompt: np.ndarray, place: int) -> Marked | None:
        own, shift = document.tokens, place - document.offset
        low, high = max(-shift, 0), min(len(own), len(prompt) - shift)
        differing = low + np.flatnonzero(own[low:high] != prompt[low + shift : high + shift])
        low = int(differing[differing < document.offset].max(initial=low - 1)) + 1
        high = int(differing[differing >= document.offset].min(initial=high))
        if low > _EDGE or high < len(own) - _EDGE:
            return None
        start, end, head, tail = low + shift, high + shift, own[:low].tolist(), own[high:].tolist()
        # The edges may be other tokens, but must be the same text: a source holds nothing but the request's.
        before, after = prompt[max(start - 2 * _EDGE, 0) : start], prompt[end : end + 2 * _EDGE]
        text = self._vocabulary.text
        has_head = not head or (is_whole(text(head)) and text(before.tolist()).endswith(text(head)))
        has_tail = not tail or (is_whole(text(tail)) and text(after.tolist()).startswith(text(tail)))
        return Marked(start, end, head, tail) if has_head and has_tail else None

    def _drop(self, document: _Document) -> None:
        del self._documents[document.tenant, document.packed]
        self._by_window[document.window].remove(document)
        if not self._by_window[document.window]:
            del self._by_window[document.window]
        self._room += len(document.tokens) + _OVERHEAD


def _length(span: Marked) -> int:
    return span.end - span.start
