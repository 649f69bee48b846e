"""Reading the layers of multi-head latent attention: their cache, what a row costs, and a probe's queries."""

from collections.abc import Callable
from typing import Any, TypeGuard

import torch
from torch import Tensor

from vllm_patches.spans import interfaces
from vllm_patches.spans.hooks.worker.layers import LayerReader, attention_groups
from vllm_patches.spans.hooks.worker.listener import WorkerListener
from vllm_patches.spans.interfaces import Original, Worker, require_attributes
from vllm_patches.spans.kv.layout import Declared
from vllm_patches.spans.models.mla.interfaces import LatentAttention, LatentBuilder

# A backend that takes rows of this length as it takes decodes expands the context for few of ours.
_LONG_ROW = 128


class LatentLayers(WorkerListener):
    def reader_for(self, attention: object) -> LayerReader | None:
        return _LatentReader(self) if is_latent(attention) else None


class _LatentReader(LayerReader):
    def __init__(self, listener: WorkerListener) -> None:
        self._listener = listener

    def declared(self, attention: Any) -> Declared:
        require_attributes((LatentAttention, attention))
        return Declared(
            1, attention.kv_lora_rank + attention.qk_rope_head_dim, 0, latent_size=attention.kv_lora_rank
        )

    def other_backend(self) -> str:
        return "TRITON_MLA"

    def watch_queries(self, attention: Any, keep: Callable[[Tensor], None]) -> None:
        def forward(original: Original, q: Tensor, *args: Any, **kwargs: Any) -> Any:
            keep(q)
            return original(q, *args, **kwargs)

        self._listener.wrap(attention, "forward_impl", forward)

    def scaled_queries(self, attention: Any, kept: Tensor) -> Tensor:
        return latent_queries(attention, kept)


def worker_expands_contexts(worker: Worker) -> bool:
    """A backend that does not tell is taken to."""
    modules = worker.model_runner.compilation_config.static_forward_context
    groups = attention_groups(worker.model_runner)
    latent = (group for group in groups if any(is_latent(modules[name]) for name in group.layer_names))
    builders = (group.get_metadata_builder() for group in latent)
    return any(
        interfaces.missing_attributes((LatentBuilder, one)) or expands_contexts(one) for one in builders
    )


def is_latent(attention: object) -> TypeGuard[LatentAttention]:
    return hasattr(attention, "kv_lora_rank")


def expands_contexts(builder: LatentBuilder) -> bool:
    """Whether a short row makes the backend put that row's whole context through `kv_b_proj`.

    Decodes read the latents as they are. Some backends treat longer rows so too, but most of those only if
    the rows are equally long, which ours are not.
    """
    return builder.query_len_support.name != "VARLEN" or builder.reorder_batch_threshold < _LONG_ROW


def latent_queries(attention: LatentAttention, queries: Tensor) -> Tensor:
    """From [tokens, heads, size], queries in float32 whose product with a cached vector is the logit."""
    plain, rotary = queries.float().split([attention.qk_nope_head_dim, attention.qk_rope_head_dim], -1)
    absorbed = torch.einsum("thp,hpl->thl", plain, _key_projection(attention, queries.dtype).float())
    return torch.cat([absorbed, rotary], -1) * attention.scale


def _key_projection(attention: LatentAttention, dtype: object) -> Tensor:
    """From a latent to each head's key, as [heads, key size, latent size]."""
    from vllm.model_executor.layers.quantization.utils.quant_utils import get_and_maybe_dequant_weights

    # With AMD's AITER, vLLM keeps only a quantised form of this.
    if (kept := getattr(attention, "W_UK_T", None)) is not None:
        return kept
    weight = get_and_maybe_dequant_weights(attention.kv_b_proj, out_dtype=dtype)
    return weight.unflatten(0, (attention.num_heads, -1))[:, : attention.qk_nope_head_dim]
