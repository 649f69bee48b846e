"""Torch stand-ins for the compiled kernels of a mixture of experts."""

from typing import Any

import torch
from torch.nn import functional


def prepack(original: Any, weight: torch.Tensor, isa: str) -> torch.Tensor:
    return weight.detach().clone()


def fused_moe(
    original: Any,
    out: torch.Tensor,
    input: torch.Tensor,
    w13: torch.Tensor,
    w2: torch.Tensor,
    w13_bias: torch.Tensor | None,
    w2_bias: torch.Tensor | None,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    act: str,
    isa: str,
    skip_weighted: bool = False,
) -> None:
    total = torch.zeros_like(input)
    for expert in range(len(w13)):
        tokens, choice = (topk_ids == expert).nonzero(as_tuple=True)
        hidden = functional.linear(input[tokens], w13[expert], None if w13_bias is None else w13_bias[expert])
        result = functional.linear(
            _gate(hidden, act), w2[expert], None if w2_bias is None else w2_bias[expert]
        )
        if not skip_weighted:
            result *= topk_weights[tokens, choice, None]
        total.index_add_(0, tokens, result)
    out.copy_(total)


def _gate(hidden: torch.Tensor, activation: str) -> torch.Tensor:
    if activation == "swigluoai":
        gate, up = hidden[:, 0::2].clamp(max=7), hidden[:, 1::2].clamp(-7, 7)
        return gate * torch.sigmoid(1.702 * gate) * (up + 1)
    gate, up = hidden.chunk(2, -1)
    if activation == "silu":
        return functional.silu(gate) * up
    return functional.gelu(gate, approximate="tanh" if activation == "gelu_tanh" else "none") * up
