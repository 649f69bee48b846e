"""Keeping room for the workspaces that vLLM allocates after it has handed the free memory to the KV cache."""

from collections.abc import Callable, Collection
from typing import Any

from vllm_patches.core.imports import module_exists
from vllm_patches.core.log import logger
from vllm_patches.patches.workspace_buffer.size import MIB, SIZE, format_size
from vllm_patches.patches.workspace_buffer.sizing import stock_size

_MAIN_BACKEND = "vllm.v1.attention.backends.flashinfer"
_SMALLEST_STOCK_SIZE = 128 * MIB


def late_growth(size: int, stock: int, backends: Collection[str], *, mla_prefill_is_late: bool) -> int:
    """How many more bytes than stock vLLM these attention modules can allocate after profiling."""
    stock_sizes = []
    for backend in backends:
        if backend == _MAIN_BACKEND:
            stock_sizes += [stock, stock]  # The second is trtllm-gen's.
        elif "flashinfer" in backend:
            stock_sizes.append(_SMALLEST_STOCK_SIZE)
        if ".mla." in backend and mla_prefill_is_late:
            stock_sizes.append(stock)
    return sum(max(size - each, 0) for each in stock_sizes)


def keep_room(original: Callable[..., int], worker: Any, *args: Any, **kwargs: Any) -> int:
    available = original(worker, *args, **kwargs)
    config = worker.vllm_config
    # vLLM sizes this kind of cache from the memory that is free after warm-up, when the workspaces exist.
    if getattr(config.cache_config, "enable_extensible_kv_cache", False):
        return available
    layers = config.compilation_config.static_forward_context.values()
    growth = late_growth(
        SIZE.read(),
        stock_size(),
        {type(getattr(layer, "impl", layer)).__module__ for layer in layers},
        mla_prefill_is_late=not module_exists("vllm.v1.attention.backends.mla.prefill"),
    )
    # A KV cache that the user sized is theirs to fit, and vLLM explains a model that leaves no room at all.
    if not growth or available <= 0 or getattr(config.cache_config, "kv_cache_memory_bytes", None):
        return available
    setting = f"{SIZE.name}={format_size(SIZE.read())}"
    if growth >= available:
        raise ValueError(
            f"{setting} will not fit: the workspaces grow by {growth // MIB} MiB, and the KV cache has only "
            f"{available // MIB} MiB to give; lower the size, or raise gpu_memory_utilization"
        )
    logger.info("workspace_buffer: %s takes %d MiB from the KV cache", setting, growth // MIB)
    return available - growth
