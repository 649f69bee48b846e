"""How a Triton kernel reaches the caches of several layers in one launch."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from vllm_patches.spans.kv.layout import Layer

_TYPES = {
    torch.float32: tl.float32,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float8_e4m3fn: tl.float8e4nv,
    torch.float8_e4m3fnuz: tl.float8e4b8,
    torch.float8_e5m2: tl.float8e5,
}


class Caches:
    """Of layers with one geometry. A kernel takes `addresses` as its argument, and `constants` by name.

    The addresses are absolute, not offsets from a tensor argument. Each layer may have a storage of its own,
    and on AMD, Triton cuts offsets to 32 bits if the argument's storage is under 2 GiB.
    """

    def __init__(self, layers: Sequence[Layer]) -> None:
        # Held, so that the addresses stay theirs.
        self.layers = layers
        addresses, geometry = [layer.cache.data_ptr() for layer in layers], layers[0].geometry()
        self.addresses = torch.tensor(addresses, dtype=torch.uint64, device=layers[0].cache.device)
        as_bytes = geometry.dtype == torch.float8_e4m3fn and not _has_e4m3()
        self.constants = {
            "DTYPE": tl.uint8 if as_bytes else _TYPES[geometry.dtype],
            "E4M3_AS_BYTES": as_bytes,
            # In bytes. The compiler needs it to use wide loads and stores.
            "ALIGNMENT": math.gcd(16, *addresses),
            "PAGE_SIZE": geometry.page_size,
            "PAGE_STRIDE": geometry.page_stride,
            "SLOT_STRIDE": geometry.slot_stride,
            "HEAD_STRIDE": geometry.head_stride,
            "HEADS": geometry.heads,
        }


def _has_e4m3() -> bool:
    """Whether Triton can convert e4m3 on the current device. Its interpreter tries, but rounds wrongly."""
    if triton.knobs.runtime.interpret:
        return False
    target = triton.runtime.driver.active.get_current_target()
    return target.backend != "cuda" or target.arch >= 89
