"""Small caches of random numbers, for tests that need no engine."""

import torch
import triton

from vllm_patches.spans.kv.layout import Declared, Layer, recognise
from vllm_patches.spans.kv.rope import Rope

DEVICE = torch.device("cpu" if triton.knobs.runtime.interpret else "cuda")


def rope(pairs, base, interleaved=False):
    return Rope(tuple(base ** (-i / pairs) for i in range(pairs)), interleaved)


def make_layers(dtype, ropes, key_size=24, value_size=40):
    """Views into one buffer, slots before heads, in two groups."""
    torch.manual_seed(0)
    dtype = getattr(torch, dtype)
    limit = min(440, torch.finfo(dtype).max)
    buffer = (100 * torch.randn(9, len(ropes), 16, 3, key_size + value_size)).clamp(-limit, limit)
    buffer, declared = buffer.to(dtype).to(DEVICE), Declared(3, key_size, value_size)
    return [
        Layer(*recognise(buffer[:, n].transpose(1, 2), declared, 16), n % 2, rope)
        for n, rope in enumerate(ropes)
    ]
