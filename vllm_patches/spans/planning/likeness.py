"""Spans that are too like the rest of their prompt to be spliced.

A model tells records, tables or versions of a file apart by what each has seen of the others. Stored spans
have seen nothing, and since nearly every token has its twin, no repair of a few of them makes up for that.
"""

import math
from collections.abc import Sequence

import numpy as np

from vllm_patches.spans.planning.intervals import Interval

# Of a span's phrases. Prose on one subject shares about a tenth, tables four tenths, and records most.
_MOST_SHARED = 0.3


def are_distinct(token_ids: Sequence[int], spans: Sequence[Interval]) -> list[bool]:
    """For each span, whether few of its phrases are also in another span or in the text around them."""
    # A longer prompt has more phrases that repeat by chance, so its phrases are longer.
    width = 3 + int(math.log(max(len(token_ids) / 1000, 1), 16))
    tokens = np.asarray(token_ids, np.int64).view(np.uint64)
    count = max(len(tokens) - width + 1, 0)
    phrases = np.zeros(count, np.uint64)
    for offset in range(width):
        phrases = (phrases + tokens[offset : offset + count]) * np.uint64(0x9E3779B97F4A7C15)
        phrases ^= phrases >> np.uint64(29)
    # The low bits say whose each phrase is: a span's number, or one more for other text.
    bits = np.uint64(len(spans).bit_length())
    owners = np.full(count, len(spans), np.uint64)
    for number, (start, end) in enumerate(spans):
        owners[start:end] = number
    # As `np.unique`, without the hash table that it builds before it sorts.
    owned = np.sort(phrases << bits | owners)
    owned = owned[np.r_[True, owned[1:] != owned[:-1]][: len(owned)]]
    phrases, owners = owned >> bits, owned - (owned >> bits << bits)
    repeats = phrases[1:] == phrases[:-1]
    is_shared = (np.r_[False, repeats] | np.r_[repeats, False])[: len(owned)]
    shared, total = (np.bincount(owners.astype(int), one, len(spans) + 1) for one in (is_shared, None))
    return (shared <= _MOST_SHARED * total)[:-1].tolist()
