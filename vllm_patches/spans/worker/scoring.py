"""How much attention a question pays to each position before it. Nothing here makes the host wait."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from vllm_patches.spans.kv.layout import Layer
from vllm_patches.spans.kv.rope import Rope

# The most numbers in one chunk's keys, and in its attention weights.
_CHUNK_NUMBERS = 4 << 20


class Shape(NamedTuple):
    """Of a layer's attention. `window` is 0 where it sees the whole prompt."""

    window: int
    num_query_heads: int


class Asking(NamedTuple):
    """A question, as `attention_received` takes it: queries by layer, slots by group, and angles by RoPE."""

    queries: Mapping[Layer, torch.Tensor]
    slots: torch.Tensor
    angles: Mapping[Rope, Sequence[torch.Tensor]]
    weights: torch.Tensor | None = None


# For each position, the most attention that it gets in any of some layers.
Scoring = Callable[[Asking], torch.Tensor]


def in_torch(shapes: Mapping[Layer, Shape], asking: Asking) -> torch.Tensor:
    """The kernel's reference."""
    by_layer = [
        attention_received(
            layer,
            asking.queries[layer],
            asking.slots[layer.group],
            window,
            asking.angles.get(layer.rope, ()),
            asking.weights,
        )
        for layer, (window, _) in shapes.items()
    ]
    return torch.stack(by_layer).amax(0)


def attention_received(
    layer: Layer,
    queries: torch.Tensor,
    slots: torch.Tensor,
    window: int = 0,
    angles: Sequence[torch.Tensor] = (),
    weights: torch.Tensor | None = None,
) -> torch.Tensor:
    """For each position, the largest of its attention weights among the queries and heads of one layer.

    `slots` are those of all positions up to the last query's. `queries` are [tokens, heads, head size] in
    float32, scaled so that their product with a stored key is the logit. `window` is 0 for full attention.
    `angles`, from `Rope.angles`, are what each slot's key has yet to be rotated by, if some blocks are
    shared. `weights` has a factor for each token's attention.
    """
    num_queries, num_heads, size = queries.shape
    length, num_kv_heads, keys_at = len(slots), layer.cache.shape[1], layer.layout.keys
    # Heads that share their keys become one longer run of queries.
    grouped = queries.transpose(0, 1).reshape(num_kv_heads, -1, size)
    query_positions = torch.arange(length - num_queries, length, device=slots.device)
    query_positions = query_positions.repeat(num_heads // num_kv_heads)[:, None]
    first = max(length - num_queries - window + 1, 0) if window else 0
    step = max(_CHUNK_NUMBERS // max(layer.numbers_per_slot, num_heads * num_queries), 1)
    chunks = [(start, min(start + step, length)) for start in range(first, length, step)]

    def logits(start: int, end: int) -> torch.Tensor:
        vectors = layer.read(slots[start:end])
        if angles:
            layer.rotate(vectors, *(table[start:end] for table in angles))
        keys = vectors[..., keys_at.start : keys_at.stop]
        result = grouped @ keys.permute(1, 2, 0)
        # Without a window, only the question's own positions are hidden from any of its tokens.
        masked_from = start if window else min(max(length - num_queries, start), end)
        distance = query_positions - torch.arange(masked_from, end, device=slots.device)
        hidden = (distance < 0) | (distance >= (window or length))
        result[..., masked_from - start :].masked_fill_(hidden, -torch.inf)
        return result

    scores = torch.zeros(length, device=slots.device)
    if len(chunks) == 1 and weights is None:
        scores[first:] = logits(*chunks[0]).softmax(-1).amax((0, 1))
        return scores
    # A long prompt's logits are computed twice, so that they need not all be kept.
    totals = torch.stack([logits(*chunk).logsumexp(-1) for chunk in chunks]).logsumexp(0)[..., None]
    if weights is not None:
        totals -= weights.log().repeat(num_heads // num_kv_heads)[:, None]
    for start, end in chunks:
        scores[start:end] = logits(start, end).sub_(totals).amax((0, 1)).exp_()
    return scores
