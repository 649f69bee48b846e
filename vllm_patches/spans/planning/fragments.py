"""Text that the model's tokenizer has no words for, and so spells with more tokens than it has characters.

A model reads such text so unsurely that its answers are often near ties. Any approximation tips some of those
the other way, however much is repaired.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate

from vllm_patches.spans.planning.intervals import Interval

Decode = Callable[[list[int]], str]
# The sample, which keeps the cost of decoding the same for any prompt.
_SPANS, _TOKENS = 8, 128


def is_in_fragments(token_ids: Sequence[int], spans: Sequence[Interval], decode: Decode) -> bool:
    middles = [(start, (start + end) // 2, end) for start, end in spans[:: -(-len(spans) // _SPANS)]]
    samples = [
        list(token_ids[max(middle - _TOKENS // 2, start) : min(middle + _TOKENS // 2, end)])
        for start, middle, end in middles
    ]
    try:
        num_tokens = sum(map(len, samples))
        return all(count < num_tokens for count in accumulate(len(decode(sample)) for sample in samples))
    except Exception:
        # A vocabulary can have unused ids, for which tokenizers raise errors of any type.
        return False
