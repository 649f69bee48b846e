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
# Flips bits of a hash past a prompt's first span.
_SPLICED = np.uint64(0x5BD1E9955BD1E995)
# A span may end this much later when it is found again.
_EDGE = 3 * _STEP
# A chat template may end a prompt with this many tokens that the next turn's prompt does not repeat.
_UNREPEATED_END = 4
# The most to keep of spliced prompts, counting one for each prompt and span, and a little for a span's edges.
_MAX_WEIGHT = 1 << 14


class SplicedPrompt(NamedTuple):
    """`first_length` is that of the first prompt in its conversation that was spliced."""

    length: int
    spans: Sequence[Marked]
    first_length: int

    @property
    def weight(self) -> int:
        return 1 + sum(1 + (len(span.head) + len(span.tail)) // 8 for span in self.spans)


class Prefixes:
    """`hashes` is always a prompt's `fingerprints.of_prefixes`, which differ from tenant to tenant."""

    def __init__(self, size: int) -> None:
        self._steps = np.zeros(size, np.uint64)
        # By the hash of all but the unrepeated end, which always covers the spans.
        self._spliced: OrderedDict[int, SplicedPrompt] = OrderedDict()
        self._weight = 0

    def add(self, hashes: np.ndarray, spans: Sequence[Marked], first_length: int) -> None:
        """`spans` are those that the prompt is spliced with."""
        steps = hashes[_STEP - 1 : spans[-1].end if spans else None : _STEP].copy()
        if spans:
            steps[spans[0].start // _STEP :] ^= _SPLICED
        self._steps[self._slots(steps)] = steps
        if spans:
            num_repeated = max(len(hashes) - _UNREPEATED_END, spans[-1].end)
            key, prompt = int(hashes[num_repeated - 1]), SplicedPrompt(len(hashes), spans, first_length)
            if replaced := self._spliced.pop(key, None):
                self._weight -= replaced.weight
            self._spliced[key] = prompt
            self._weight += prompt.weight
            while self._weight > _MAX_WEIGHT:
                self._weight -= self._spliced.popitem(last=False)[1].weight

    def exact_length(self, hashes: np.ndarray) -> int:
        """How much of the prompt's beginning was computed exactly for an earlier one."""
        return self._known_length(hashes[_STEP - 1 :: _STEP])

    def was_spliced_up_to(self, hashes: np.ndarray, position: int) -> bool:
        """Whether an earlier prompt began with about this much of it, and was spliced."""
        length = self._known_length(hashes[_STEP - 1 :: _STEP] ^ _SPLICED)
        return length > 0 and length + _EDGE >= position

    def continued(self, hashes: np.ndarray, exact_length: int) -> SplicedPrompt | None:
        """The longest spliced prompt that this one repeats or continues, beyond what is exact of it."""
        longest_first = hashes[exact_length:][::-1].tolist() if self._spliced else []
        key = next(filter(self._spliced.__contains__, longest_first), None)
        return None if key is None else self._spliced[key]

    def _known_length(self, steps: np.ndarray) -> int:
        known = np.flatnonzero(self._steps[self._slots(steps)] == steps)
        return (int(known[-1]) + 1) * _STEP if len(known) else 0

    def _slots(self, hashes: np.ndarray) -> np.ndarray:
        return (hashes % np.uint64(len(self._steps))).astype(np.int64)
