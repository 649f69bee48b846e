"""Rows of the batch beyond `max_num_seqs`, so that a full engine still has room for runs and sources.

vLLM sizes its workers' tables by `max_num_seqs`, and admits up to `max_num_active_seqs` requests. So the
user's limit becomes the second, and the first is raised.
"""

from typing import Any

from vllm_patches.spans.hooks import compat, support
from vllm_patches.spans.interfaces import Original

NUM_SPARE_ROWS = 64


def create_engine_config(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    vllm_config = original(self, *args, **kwargs)
    _reserve(vllm_config)
    return vllm_config


def _reserve(vllm_config: Any) -> None:
    config = vllm_config.scheduler_config
    # Recurrent layers need memory for every row.
    if not compat.has_limit_on_active_requests(config) or vllm_config.model_config.is_hybrid:
        return
    if vllm_config.model_config.is_attention_free or any(support.in_config(vllm_config)):
        return
    config.max_num_active_seqs = config.max_num_active_seqs or config.max_num_seqs
    num_rows = min(config.max_num_active_seqs + NUM_SPARE_ROWS, _max_num_rows(vllm_config))
    if num_rows > config.max_num_seqs:
        config.max_num_seqs = num_rows
        _resolve_graph_sizes_again(vllm_config)


def _max_num_rows(vllm_config: Any) -> int:
    """vLLM demands room in a step for a token of every row and, with LoRA, for every row's drafts too."""
    num_drafts = vllm_config.num_speculative_tokens if vllm_config.lora_config else 0
    return vllm_config.scheduler_config.max_num_batched_tokens // (1 + num_drafts)


def _resolve_graph_sizes_again(vllm_config: Any) -> None:
    """vLLM records the token counts of all its CUDA graphs, and a drafter's follow from `max_num_seqs`. The
    engine's process works them out once more, and stops if they differ from the record.

    Only the record is dropped. The sizes of the model's prefill and decode graphs stay as they were resolved
    for the user's limit, so the spare rows, in which no request decodes, add none of those.
    """
    graphs = vllm_config.compilation_config
    if compat.records_graph_sizes(graphs):
        graphs.cudagraph_capture_sizes = graphs.max_cudagraph_capture_size = None
        vllm_config.__post_init__()
