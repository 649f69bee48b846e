"""Multi-head latent attention (MLA): which kinds can be spliced, what a row costs, and a probe's queries.

An MLA layer keeps one vector for each token: a latent, from which `kv_b_proj` gives every head's key and
value, and then a small rotary key that all heads share. Only that last part depends on the position.
"""

from typing import TYPE_CHECKING, Any, TypeGuard

from vllm_patches.spans.vllm_hooks.interfaces import LatentAttention, LatentBuilder

if TYPE_CHECKING:
    from torch import Tensor

# A backend that takes rows of this length as it takes decodes expands the context for few of ours.
_LONG_ROW = 128


def why_not_spliced(config: Any) -> str:
    """Completes "no span is reused, since ...". Empty for a model without MLA, and for dense MLA."""
    model, cache_dtype = config.model_config, config.cache_config.cache_dtype
    text_config = model.hf_text_config
    has_latent = bool(getattr(text_config, "kv_lora_rank", None))
    if not model.use_mla:
        return "vLLM runs the model's MLA as plain attention, with no latent cache" if has_latent else ""
    if not has_latent or any(getattr(text_config, "compress_ratios", None) or ()):
        return "the model's MLA compresses several tokens into one entry of its cache"
    # The self-check's prompt is far shorter than `index_topk`, so the indexer never has to choose in it.
    if hasattr(text_config, "index_topk"):
        return "the model's MLA is sparse, and the self-check cannot prove its indexer's cache"
    if cache_dtype.endswith("_ds_mla"):
        return f"the model's MLA has a packed cache ({cache_dtype}); pass --kv-cache-dtype auto"
    return ""


def is_latent(attention: object) -> TypeGuard[LatentAttention]:
    return hasattr(attention, "kv_lora_rank")


def expands_contexts(builder: LatentBuilder) -> bool:
    """Whether a short row makes the backend put that row's whole context through `kv_b_proj`.

    Decodes read the latents as they are. Some backends treat longer rows so too, but most of those only if
    the rows are equally long, which ours are not.
    """
    return builder.query_len_support.name != "VARLEN" or builder.reorder_batch_threshold < _LONG_ROW


def latent_queries(attention: LatentAttention, queries: "Tensor") -> "Tensor":
    """From [tokens, heads, size], queries in float32 whose product with a cached vector is the logit."""
    import torch

    plain, rotary = queries.float().split([attention.qk_nope_head_dim, attention.qk_rope_head_dim], -1)
    absorbed = torch.einsum("thp,hpl->thl", plain, _key_projection(attention, queries.dtype).float())
    return torch.cat([absorbed, rotary], -1) * attention.scale


def _key_projection(attention: LatentAttention, dtype: object) -> "Tensor":
    """From a latent to each head's key, as [heads, key size, latent size]."""
    from vllm.model_executor.layers.quantization.utils.quant_utils import get_and_maybe_dequant_weights

    # With AMD's AITER, vLLM keeps only a quantised form of this.
    if (kept := getattr(attention, "W_UK_T", None)) is not None:
        return kept
    weight = get_and_maybe_dequant_weights(attention.kv_b_proj, out_dtype=dtype)
    return weight.unflatten(0, (attention.num_heads, -1))[:, : attention.qk_nope_head_dim]
