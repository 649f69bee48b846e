"""How earlier prompts began, so that a prompt which continues one is computed as that one was.

vLLM's prefix cache cannot say this. It knows nothing of a request that is still waiting or has been evicted,
and it finds spliced blocks only for a request that already has the same spans.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vllm_patches.spans.prompt.markers import Marked

_STEP = 16
# A chat template may end a prompt with this many tokens that the next turn's prompt does not repeat.
_UNREPEATED_END = 4
# The most to keep of spliced prompts, counting one for each prompt and span, and a little for a span's edges.
_MAX_WEIGHT = 1 << 14


class SplicedPrompt(NamedTuple):
    length: int
    spans: Sequence[Marked]

    @property
    def weight(self) -> int:
        return 1 + sum(1 + (len(span.head) + len(span.tail)) // 8 for span in self.spans)


class Prefixes:
    """`hashes` is always a prompt's `fingerprints.of_prefixes`, which differ from tenant to tenant."""

    def __init__(self, size: int) -> None:
        self._exact = np.zeros(size, np.uint64)
        # By the hash of all but the unrepeated end, which always covers the spans.
        self._spliced: OrderedDict[int, SplicedPrompt] = OrderedDict()
        self._weight = 0

    def add(self, hashes: np.ndarray, spans: Sequence[Marked]) -> None:
        """`spans` are those that the prompt is spliced with."""
        exact = hashes[_STEP - 1 : spans[0].start if spans else None : _STEP]
        self._exact[self._slots(exact)] = exact
        if spans:
            num_repeated = max(len(hashes) - _UNREPEATED_END, spans[-1].end)
            key, prompt = int(hashes[num_repeated - 1]), SplicedPrompt(len(hashes), spans)
            if replaced := self._spliced.pop(key, None):
                self._weight -= replaced.weight
            self._spliced[key] = prompt
            self._weight += prompt.weight
            while self._weight > _MAX_WEIGHT:
                self._weight -= self._spliced.popitem(last=False)[1].weight

    def exact_length(self, hashes: np.ndarray) -> int:
        """How much of the prompt's beginning was computed exactly for an earlier one."""
        steps = hashes[_STEP - 1 :: _STEP]
        known = np.flatnonzero(self._exact[self._slots(steps)] == steps)
        return (int(known[-1]) + 1) * _STEP if len(known) else 0

    def continued(self, hashes: np.ndarray, exact_length: int) -> SplicedPrompt | None:
        """The longest spliced prompt that this one repeats or continues, beyond what is exact of it."""
        longest_first = hashes[exact_length:][::-1].tolist() if self._spliced else []
        key = next(filter(self._spliced.__contains__, longest_first), None)
        return None if key is None else self._spliced[key]

    def _slots(self, hashes: np.ndarray) -> np.ndarray:
        return (hashes % np.uint64(len(self._exact))).astype(np.int64)
