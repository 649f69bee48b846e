"""vLLM's Triton attention backend, with its cache layout, and torch in place of its kernels."""

import functools
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend, TritonAttentionImpl

from vllm_patches_cpu.attention_plan import Context, plan

_DEFAULT_BLOCK_SIZE = 16
# Keys that every query sees get a call of their own, with no mask, once keys times queries reach this.
_UNMASKED_FROM_PAIRS = 200_000
# The later keys need a mask, and are read by this many queries at a time.
_QUERIES_IN_A_MASK = 64
# Unlike the public function, it also returns each query's log-sum-exp.
_flash_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


class TorchAttentionBackend(TritonAttentionBackend):
    supported_kv_cache_dtypes = ("auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2")

    @staticmethod
    def get_impl_cls() -> type["TorchAttention"]:
        return TorchAttention

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        """The same in every release. vLLM's own default is 16 up to 0.33, and 64 from 0.34."""
        return _DEFAULT_BLOCK_SIZE


class TorchAttention(TritonAttentionImpl):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.attn_type != "decoder" or self.alibi_slopes is not None:
            raise ValueError("the CPU platform has causal attention only, without ALiBi")
        self.window = self.sliding_window[0] + 1
        self.is_plain = self.sinks is None and not self.logits_soft_cap
        self.stored_as = torch.float8_e5m2 if self.kv_cache_dtype == "fp8_e5m2" else self.fp8_dtype

    def do_kv_cache_update(
        self, layer: Any, key: torch.Tensor, value: torch.Tensor, kv_cache: torch.Tensor, slot_mapping: Any
    ) -> None:
        slots, key, value = slot_mapping, key[: len(slot_mapping)], value[: len(slot_mapping)]
        if (is_padding := slot_mapping.numpy() < 0).any():
            slots, key, value = (x[torch.from_numpy(~is_padding)] for x in (slots, key, value))
        if kv_cache.element_size() == 1:
            limit = torch.finfo(self.stored_as).max
            both = torch.cat((key / layer._k_scale.view(-1, 1), value / layer._v_scale.view(-1, 1)), -1)
            both = both.clamp(-limit, limit).to(self.stored_as).view(kv_cache.dtype)
        else:
            both = torch.cat((key, value), -1).to(kv_cache.dtype)
        kv_cache[slots // kv_cache.shape[2], :, slots % kv_cache.shape[2]] = both

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Any,
        output: torch.Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> torch.Tensor:
        if attn_metadata is None:
            return output.zero_()
        rows = (attn_metadata.query_start_loc, attn_metadata.seq_lens, attn_metadata.block_table)
        by_head = output.view(query.shape)
        for context in plan(*rows, kv_cache.shape[2], self.window, self.is_plain):
            keys, values = self.read_context(layer, kv_cache, attn_metadata, context, query.dtype)
            for tokens, seen, positions in context.tiles:
                result = self._attend(
                    query[tokens].transpose(0, 1), keys[:, seen], values[:, seen], positions
                )
                by_head[tokens] = result.transpose(0, 1)
        return output

    def read_context(
        self, layer: Any, kv_cache: torch.Tensor, attn_metadata: Any, context: Context, dtype: torch.dtype
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """A copy of its keys and values, which a backend that extends this one may change."""
        return self._gather(layer, kv_cache, context.blocks, dtype)

    def _gather(
        self, layer: Any, kv_cache: torch.Tensor, blocks: torch.Tensor, dtype: torch.dtype
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Keys and values as [heads, tokens, head size]."""
        both = kv_cache.transpose(1, 2).index_select(0, blocks).flatten(0, 1).transpose(0, 1)
        if both.element_size() > 1:
            return both.to(dtype).tensor_split([self.head_size], -1)
        keys, values = both.view(self.stored_as).to(dtype).tensor_split([self.head_size], -1)
        key_scale, value_scale = (one.to(dtype).view(-1, 1, 1) for one in (layer._k_scale, layer._v_scale))
        return keys * key_scale, values * value_scale

    def _attend(
        self,
        query: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        positions: range | tuple[int, ...],
    ) -> torch.Tensor:
        """`positions` says which of the keys is each query's own, in rising order."""
        (heads, count, _), length = query.shape, keys.shape[1]
        window = self.window if self.window < length else 0
        if self.is_plain and not window and positions == range(length):
            return scaled_dot_product_attention(
                query[None], keys[None], values[None], is_causal=True, scale=self.scale, enable_gqa=True
            )[0]
        is_flash = self.is_plain and not window and keys.shape[-1] == values.shape[-1]
        if is_flash and count > _QUERIES_IN_A_MASK and count * positions[0] >= _UNMASKED_FROM_PAIRS:
            return _attend_in_two_parts(query, keys, values, positions, self.scale)
        # Heads that share their keys become one longer run of queries.
        query = query.reshape(len(keys), -1, query.shape[-1])
        mask = _mask(positions, window, heads // len(keys), query.dtype)
        if self.is_plain:
            result = scaled_dot_product_attention(
                query[None], keys[None], values[None], mask, scale=self.scale
            )
            return result.reshape(heads, count, -1)
        scores = query.float() @ keys.float().transpose(1, 2) * self.scale
        if self.logits_soft_cap:
            scores = torch.tanh(scores / self.logits_soft_cap) * self.logits_soft_cap
        scores = (scores + mask).view(heads, count, length)
        total = scores.logsumexp(-1, keepdim=True)
        if self.sinks is not None:
            total = torch.logaddexp(total, self.sinks.float()[:, None, None])
        weights = (scores - total).exp().to(values.dtype).view(len(keys), -1, length)
        return (weights @ values).view(heads, count, -1)


def _attend_in_two_parts(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    positions: range | tuple[int, ...],
    scale: float,
) -> torch.Tensor:
    """The keys before the first query need no mask. Of the others, a few queries at a time read their own."""

    def attend(rows: slice, seen: slice, mask: torch.Tensor | None = None) -> list[torch.Tensor]:
        grouped = query[:, rows].reshape(1, len(keys), -1, query.shape[-1])
        result, total = _flash_attention(
            grouped, keys[None, :, seen], values[None, :, seen], attn_mask=mask, scale=scale
        )
        return [one.reshape(len(query), -1, one.shape[-1]) for one in (result, total[..., None])]

    first = positions[0]
    result, total = attend(slice(None), slice(first))
    for start in range(0, len(positions), _QUERIES_IN_A_MASK):
        rows = slice(start, start + _QUERIES_IN_A_MASK)
        own = tuple(position - first for position in positions[rows])
        mask = _mask(own, 0, len(query) // len(keys), query.dtype)
        near, near_total = attend(rows, slice(first, first + own[-1] + 1), mask)
        result[:, rows].lerp_(near, (near_total - total[:, rows]).sigmoid_().to(near.dtype))
    return result


def _mask(positions: range | tuple[int, ...], window: int, repeats: int, dtype: torch.dtype) -> torch.Tensor:
    if window or isinstance(positions, tuple):
        return _mask_by_position(positions, window, repeats, dtype)
    # These masks differ in length only by zeros on the left, so rows as well as layers can share one.
    length = positions.stop
    return _causal_mask(len(positions), 1 << (length - 1).bit_length(), repeats, dtype)[:, -length:]


@functools.lru_cache(maxsize=16)
def _mask_by_position(
    positions: range | tuple[int, ...], window: int, repeats: int, dtype: torch.dtype
) -> torch.Tensor:
    own, keys = torch.tensor(positions)[:, None], torch.arange(max(positions) + 1)
    hidden = (keys > own) | (keys <= own - window) if window else keys > own
    return torch.zeros(hidden.shape, dtype=dtype).masked_fill_(hidden, -torch.inf).repeat(repeats, 1)


@functools.lru_cache(maxsize=8)
def _causal_mask(count: int, length: int, repeats: int, dtype: torch.dtype) -> torch.Tensor:
    mask = torch.zeros(repeats, count, length, dtype=dtype)
    mask[:, :, -count:] = torch.full((count, count), -torch.inf, dtype=dtype).triu(1)
    return mask.view(-1, length)
