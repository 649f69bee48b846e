"""Adding the way out to errors that a workspace causes."""

import re
from collections.abc import Callable
from typing import Any

from vllm_patches.patches.workspace_buffer.size import LARGEST, MIB, SIZE, format_size
from vllm_patches.patches.workspace_buffer.sizing import largest_main_buffer, stock_size

_OVERFLOW = re.compile(
    r"memory for (?P<name>\w+) with size (?P<size>\d+) and alignment \d+"
    r"(?:, but only (?P<left>\d+) bytes available)? in AlignedAllocator"
)
# Attention's allocations from the buffers that we size. The same allocator also serves FlashInfer's own
# integer workspace and its GEMM workspaces, and no size of ours helps when those overflow.
_FLOAT_BUFFER = re.compile(r"(tmp_[vs]|partial_o|partial_lse|^(fmha|trtllm_gen)_\w+_workspace)$")
_STEP = 64 * MIB


def size_that_fits(message: str, capacity: int) -> int | None:
    """None unless the message is an overflow of a workspace that we size, of at most `capacity` bytes."""
    found = _OVERFLOW.search(message)
    if not found or not _FLOAT_BUFFER.search(found["name"]):
        return None
    # The message gives one allocation, not the total. `tmp_v` is the first and by far the largest, so a
    # sixteenth more covers those that would have followed it.
    in_use = 0 if found["name"].endswith("tmp_v") else max(capacity - int(found["left"] or 0), 0)
    needed = in_use + int(found["size"])
    return -(-(needed + needed // 16) // _STEP) * _STEP


def explain(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return original(*args, **kwargs)
    except RuntimeError as error:
        if SIZE.name not in str(error) and (advice := _advice(error)):
            error.args = (f"{error}\n{advice}",)
        raise


def _advice(error: RuntimeError) -> str | None:
    size = SIZE.read()
    if size and type(error).__name__ == "OutOfMemoryError":
        return (
            f"{SIZE.name} gives each FlashInfer workspace {format_size(size)}. "
            "If that is what does not fit, lower it or gpu_memory_utilization."
        )
    fit = size_that_fits(str(error), max(size, stock_size(), largest_main_buffer()))
    if fit is None:
        return None
    if fit > LARGEST:
        return f"That is more than {SIZE.name} allows; lower max_num_batched_tokens."
    return f"Set {SIZE.name}={fit} ({format_size(fit)}) to fit this batch."
