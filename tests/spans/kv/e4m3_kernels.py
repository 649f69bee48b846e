"""The kernel's e4m3 conversions, on whole tensors."""

import torch
import triton
import triton.language as tl

from tests.spans.kv.layers import DEVICE
from vllm_patches.spans.kv.triton_e4m3 import decode, encode


@triton.jit
def _convert(given, result, count, ENCODE: tl.constexpr):
    index = tl.program_id(0) * 4096 + tl.arange(0, 4096)
    loaded = tl.load(given + index, index < count)
    tl.store(result + index, encode(loaded) if ENCODE else decode(loaded), index < count)


def convert(given):
    """Bytes to float32, or float32 to bytes."""
    encoding = given.dtype == torch.float32
    result = torch.empty(len(given), dtype=torch.uint8 if encoding else torch.float32, device=DEVICE)
    _convert[(triton.cdiv(len(given), 4096),)](given.to(DEVICE), result, len(given), encoding)
    return result.cpu()
