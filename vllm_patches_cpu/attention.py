"""vLLM's Triton attention backend, with its cache layout, and torch in place of its kernels."""

import functools
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend, TritonAttentionImpl

# Queries that see an earlier context go in tiles, so that little of the masked half is computed.
_TILE = 256
_DEFAULT_BLOCK_SIZE = 16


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
        self.stored_as = torch.float8_e5m2 if self.kv_cache_dtype == "fp8_e5m2" else self.fp8_dtype

    def do_kv_cache_update(
        self, layer: Any, key: torch.Tensor, value: torch.Tensor, kv_cache: torch.Tensor, slot_mapping: Any
    ) -> None:
        rows = (slot_mapping >= 0).nonzero().squeeze(1)
        slots, key, value = slot_mapping[rows], key[rows], value[rows]
        if kv_cache.element_size() == 1:
            limit = torch.finfo(self.stored_as).max
            both = torch.cat((key / layer._k_scale, value / layer._v_scale), -1)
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
        starts = attn_metadata.query_start_loc.tolist()
        lengths = attn_metadata.seq_lens.tolist()
        gathered: list[int] = []
        # Longest first: a row whose blocks are a prefix of the last row's needs no gather of its own.
        for row in sorted(range(len(starts) - 1), key=lengths.__getitem__, reverse=True):
            first, last, length = starts[row], starts[row + 1], lengths[row]
            if first == last:
                continue
            blocks = attn_metadata.block_table[row, : -(-length // kv_cache.shape[2])]
            ids = blocks.tolist()
            if ids != gathered[: len(ids)]:
                gathered, (keys, values) = ids, self._gather(layer, kv_cache, blocks, query.dtype)
            tile = length if last - first == length and self._is_plain(length) else _TILE
            for start in range(first, last, tile):
                end = min(start + tile, last)
                seen = length - (last - end)
                result = self._attend(query[start:end].transpose(0, 1), keys[:, :seen], values[:, :seen])
                output[start:end] = result.transpose(0, 1).reshape(output[start:end].shape)
        return output

    def _is_plain(self, length: int) -> bool:
        return self.sinks is None and not self.logits_soft_cap and not 0 < self.window < length

    def _gather(
        self, layer: Any, kv_cache: torch.Tensor, blocks: torch.Tensor, dtype: torch.dtype
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Keys and values as [heads, tokens, head size]."""
        both = kv_cache.transpose(1, 2)[blocks].flatten(0, 1).transpose(0, 1)
        if both.element_size() > 1:
            return both.to(dtype).tensor_split([self.head_size], -1)
        keys, values = both.view(self.stored_as).to(dtype).tensor_split([self.head_size], -1)
        return keys * layer._k_scale.to(dtype), values * layer._v_scale.to(dtype)

    def _attend(self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """The queries are those of the last tokens."""
        heads, count, _ = query.shape
        if self.window:
            # Blocks that have left the window may have been given to someone else.
            keys, values = (x[:, -(self.window + count - 1) :] for x in (keys, values))
        length = keys.shape[1]
        if count == length and self._is_plain(length):
            return scaled_dot_product_attention(
                query[None], keys[None], values[None], is_causal=True, scale=self.scale, enable_gqa=True
            )[0]
        # Heads that share their keys become one longer run of queries.
        query = query.reshape(len(keys), -1, query.shape[-1])
        mask = _mask(count, length, self.window, heads // len(keys), query.dtype)
        if self.sinks is None and not self.logits_soft_cap:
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


def _mask(count: int, length: int, window: int, repeats: int, dtype: torch.dtype) -> torch.Tensor:
    # Masks differ in length only by zeros on the left, so rows and layers can share one.
    mask = _causal_mask(count, 1 << (length - 1).bit_length(), repeats, dtype)[:, -length:]
    if count > 1 and 0 < window < length:
        hidden = torch.full((count, count), -torch.inf, dtype=dtype).tril(length - count - window)
        mask = mask.clone()
        mask[:, :count] += hidden.repeat(repeats, 1)
    return mask


@functools.lru_cache(maxsize=8)
def _causal_mask(count: int, length: int, repeats: int, dtype: torch.dtype) -> torch.Tensor:
    mask = torch.zeros(repeats, count, length, dtype=dtype)
    mask[:, :, -count:] = torch.full((count, count), -torch.inf, dtype=dtype).triu(1)
    return mask.view(-1, length)
