"""Rows of the batch beyond `max_num_seqs`, so that a full engine still has room for runs and sources.

vLLM sizes its workers' tables by `max_num_seqs`, and admits up to `max_num_active_seqs` requests. So the
user's limit becomes the second, and the first is raised.
"""

from typing import Any

from vllm_patches.spans.vllm_hooks import support

NUM_SPARE_ROWS = 64


def reserve(vllm_config: Any) -> None:
    config = vllm_config.scheduler_config
    # Before vLLM 0.32 there is only the one limit. Recurrent layers need memory for every row.
    if not hasattr(config, "max_num_active_seqs") or vllm_config.model_config.is_hybrid:
        return
    if vllm_config.model_config.is_attention_free or any(support.in_config(vllm_config)):
        return
    config.max_num_active_seqs = config.max_num_active_seqs or config.max_num_seqs
    num_rows = min(config.max_num_active_seqs + NUM_SPARE_ROWS, config.max_num_batched_tokens)
    config.max_num_seqs = max(config.max_num_seqs, num_rows)
