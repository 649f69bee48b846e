"""Multi-head latent attention (MLA), on the latent cache that vLLM uses on a GPU.

vLLM's own code divides a batch into decodes and prefills, and expands each prefill's context in chunks.
Torch stands in for the two kernels that remain: the write to the cache, and attention for decodes.
"""

import copy
from typing import Any

import torch
from vllm.model_executor.layers.attention.mla_attention import MLACommonBackend
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLAImpl

# A larger block is several pages, as it is for a GPU's MLA kernels.
_PAGE_SIZE = 16
_FP8 = torch.float8_e4m3fn


class TorchLatentBackend(MLACommonBackend):
    supported_dtypes = (torch.float16, torch.bfloat16, torch.float32)
    supported_kv_cache_dtypes = ("auto", "float16", "bfloat16", "fp8", "fp8_e4m3")

    @staticmethod
    def get_name() -> str:
        return "CPU_MLA"

    @staticmethod
    def get_impl_cls() -> type["TorchLatentAttention"]:
        return TorchLatentAttention

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        """Any."""
        return []

    @staticmethod
    def get_supported_kernel_block_sizes(*args: Any, **kwargs: Any) -> list[int]:
        return [_PAGE_SIZE]

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return _PAGE_SIZE


class TorchLatentAttention(CPUMLAImpl):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # On a CPU, vLLM refuses to gather from an fp8 cache. It is only ever given a dequantised copy.
        self.kv_cache_dtype = "auto"

    def do_kv_cache_update(
        self,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
        kv_cache_dtype: str,
        k_scale: torch.Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if not kv_cache.numel():
            return
        is_real = slot_mapping >= 0
        slots = slot_mapping[is_real]
        both = torch.cat((kv_c_normed, k_pe.flatten(1)), -1)[: len(is_real)][is_real]
        if kv_cache.element_size() == 1:
            limit = torch.finfo(_FP8).max
            both = (both / k_scale).clamp(-limit, limit).to(_FP8).view(kv_cache.dtype)
        kv_cache[slots // kv_cache.shape[1], slots % kv_cache.shape[1]] = both.to(kv_cache.dtype)

    def forward_mqa(
        self, q: tuple[torch.Tensor, torch.Tensor], kv_cache: torch.Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[torch.Tensor, None]:
        """Each row has one token, whose heads all attend to the same latents."""
        queries, decode = torch.cat(q, -1), attn_metadata.decode
        output = queries.new_zeros(*queries.shape[:2], self.kv_lora_rank)
        for row, length in enumerate(decode.seq_lens.tolist()):
            pages = decode.block_table[row, : -(-length // kv_cache.shape[1])]
            keys = _read(kv_cache, pages, layer._k_scale).flatten(0, 1)[:length]
            weights = (queries[row].float() @ keys.T * self.scale).softmax(-1)
            output[row] = weights @ keys[:, : self.kv_lora_rank]
        return output, None

    def _compute_prefill_context(
        self, q: torch.Tensor, kv_cache: torch.Tensor, attn_metadata: Any, k_scale: torch.Tensor
    ) -> Any:
        """vLLM's gather for CPUs needs a cache without gaps, so it gets a copy of the pages in use."""
        metadata = copy.copy(attn_metadata)
        prefill = metadata.prefill = copy.copy(metadata.prefill)
        width = -(-metadata.max_seq_len // kv_cache.shape[1])
        pages, prefill.block_table = prefill.block_table[:, :width].unique(return_inverse=True)
        return super()._compute_prefill_context(q, _read(kv_cache, pages, k_scale), metadata, k_scale)


def _read(kv_cache: torch.Tensor, pages: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """A copy in float32."""
    if kv_cache.element_size() > 1:
        return kv_cache.index_select(0, pages).float()
    return kv_cache.view(torch.uint8).index_select(0, pages).view(_FP8).float() * scale
