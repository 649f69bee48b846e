"""A stand-in for the kernel that applies a grammar. Interpreted, it is slower than a small model."""

from typing import Any

import numpy as np
import torch

_PARAMETERS = (
    *("logits_ptr", "logits_stride", "logits_indices_ptr", "cu_num_logits_ptr", "bitmask_ptr"),
    *("bitmask_stride", "vocab_size", "MASK_STRIDE", "BLOCK_SIZE"),
)


def where_it_fits(kernel: Any) -> Any:
    """The kernel itself in a release that gives it other parameters."""
    return ApplyBitmask(kernel) if tuple(kernel.arg_names) == _PARAMETERS else kernel


class ApplyBitmask:
    """Launched as a kernel is: `kernel[grid](...)`."""

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel

    def __getattr__(self, name: str) -> Any:
        """vLLM's CPU platform adjusts the kernel's heuristics."""
        return getattr(self.kernel, name)

    def __getitem__(self, grid: Any) -> "ApplyBitmask":
        return self

    def __call__(self, logits: torch.Tensor, *args: Any, MASK_STRIDE: int, **kwargs: Any) -> None:
        _, keys, starts, masks, _, vocab_size = args
        for key, mask in zip(keys.tolist(), masks.numpy(), strict=True):
            request, position = divmod(key, MASK_STRIDE)
            if (row := starts[request] + position) < starts[request + 1]:
                allowed = np.unpackbits(mask.view(np.uint8), count=vocab_size, bitorder="little")
                logits[row].masked_fill_(torch.from_numpy(allowed == 0), -torch.inf)
