"""Whether FlashInfer will copy each row's context, and so whether extra rows need a limit.

TRT-LLM's prefill kernel cannot take 16-bit queries with an fp8 cache. vLLM then dequantises the context of
every prefill row into a new tensor, in which all rows are as long as the longest.
"""

import torch

from vllm_patches.spans.hooks import compat
from vllm_patches.spans.hooks.worker.layers import attention_groups
from vllm_patches.spans.interfaces import FlashInferBuilder, ModelRunner, require_attributes
from vllm_patches.spans.worker import context_limit


def max_context_tokens(runner: ModelRunner) -> int | None:
    groups = (group for group in attention_groups(runner) if group.backend.get_name() == "FLASHINFER")
    builders: list[FlashInferBuilder] = [group.get_metadata_builder() for group in groups]
    require_attributes(*((FlashInferBuilder, builder) for builder in builders))
    copying = [builder for builder in builders if _copies_contexts(builder)]
    if not copying:
        return None
    if compat.trtllm_copies_whole_block_tables():
        return 0
    free_bytes, _ = torch.cuda.mem_get_info(runner.device)
    # Layers run one after another, so the most costly decides.
    return min(
        context_limit.max_context_tokens(
            free_bytes,
            bytes_per_token=2 * one.num_kv_heads * one.head_dim * one.q_data_type_prefill.itemsize,
            page_size=one.page_size,
            max_rows=runner.max_num_reqs,
        )
        for one in copying
    )


def _copies_contexts(builder: FlashInferBuilder) -> bool:
    from vllm.utils.flashinfer import use_trtllm_attention

    if not builder.cache_dtype.startswith("fp8") or builder.q_data_type_prefill.itemsize == 1:
        return False
    # The question that the builder asks in each step. For prefills, the answer does not depend on lengths.
    return use_trtllm_attention(
        num_qo_heads=builder.num_qo_heads,
        num_kv_heads=builder.num_kv_heads,
        num_tokens=1,
        max_seq_len=1,
        dcp_world_size=1,
        kv_cache_dtype=builder.cache_dtype,
        q_dtype=builder.q_data_type_prefill,
        is_prefill=True,
        # Only TRT-LLM reads pages this large.
        force_use_trtllm=builder.page_size >= 128 or builder.attention_config.use_trtllm_attention,
        has_sinks=builder.has_sinks,
    )
