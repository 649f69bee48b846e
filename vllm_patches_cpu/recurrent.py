"""Mamba-2, gated delta nets and short convolutions in torch, in place of vLLM's compiled CPU kernels.

A scan goes a chunk of tokens at a time, with matrix products within each. All of it is in float32.
"""

import functools
import itertools
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vllm_patches_cpu.changes import stand_in

_CHUNK = 64
_DELTA_NET = "vllm.model_executor.layers.mamba.ops.cpu.gdn_attention"


def _convolve(
    x: Tensor, window: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None
) -> Tensor:
    """`x` is [..., channels, tokens]. `window` has the tokens before those, and is moved on."""
    inputs = torch.cat([window.float(), x.float()], -1)
    window.copy_(inputs[..., -window.shape[-1] :])
    out = (inputs.unfold(-1, weight.shape[-1], 1) * weight.reshape(len(weight), 1, -1)).sum(-1)
    out = out if bias is None else out + bias[:, None]
    return functional.silu(out) if activation else out


def _decays(log_decay: Tensor) -> tuple[Tensor, Tensor]:
    """From [heads, tokens]: what each token has left of the chunk's start, and of each earlier token."""
    total = log_decay.cumsum(-1)
    return total.exp()[..., None], (total[:, :, None] - total[:, None]).tril().exp().tril()


def _advance(state: Tensor, queries: Tensor, keys: Tensor, values: Tensor, log_decay: Tensor) -> Tensor:
    """Linear attention with decay. `state` is [heads, value, key], and the others [heads, tokens, ...]."""
    from_start, between = _decays(log_decay)
    out = from_start * queries @ state.mT + (queries @ keys.mT * between) @ values
    state.copy_(from_start[:, -1:] * state + (values * between[:, -1, :, None]).mT @ keys)
    return out


def _by_head(tensor: Tensor, num_heads: int) -> Tensor:
    """From [tokens, groups, ...] to [heads, tokens, ...]."""
    return tensor.float().repeat_interleave(num_heads // tensor.shape[1], 1).transpose(0, 1)


def _no_drafts(*signs: object) -> None:
    if any(sign is not None for sign in signs):
        raise NotImplementedError("the CPU platform has no speculative decoding with recurrent layers")


def causal_conv1d_update_cpu_vec(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    slots: Tensor,
    query_start_loc: Tensor | None,
    pad_slot_id: int,
) -> Tensor:
    _no_drafts(query_start_loc)
    slots = slots.flatten().long()
    windows = conv_state[slots]
    out = _convolve(x.reshape(*x.shape[:2], -1), windows, weight, bias, activation)
    conv_state[slots[slots != pad_slot_id]] = windows[slots != pad_slot_id]
    return out.reshape(x.shape).to(x.dtype)


def causal_conv1d_weight_pack(weight: Tensor) -> Tensor:
    return weight.unsqueeze(1)


def mamba_chunk_scan_fwd_cpu(
    out: Tensor,
    states: Tensor,
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor | None,
    z: Tensor | None,
    cu_seqlens: Tensor,
    chunk_states: Tensor | None = None,
    cu_chunk_seqlens: Tensor | None = None,
) -> None:
    starts, num_heads = cu_seqlens.tolist(), x.shape[1]
    inputs = [_by_head(one, num_heads) for one in (c, b, x * dt[..., None], dt * a)]
    edges = range(0, len(x), _CHUNK) if cu_chunk_seqlens is None else cu_chunk_seqlens.tolist()
    result, sequence = torch.zeros(x.shape), -1
    for number, (start, end) in enumerate(itertools.pairwise(sorted({*starts, *edges}))):
        sequence += start in starts
        chunk = (one[:, start:end] for one in inputs)
        result[start:end] = _advance(states[sequence], *chunk).transpose(0, 1)
        if chunk_states is not None:
            chunk_states[number] = states[sequence]
    out.copy_(_with_skip_and_gate(result, x, d, z))


def selective_state_update_cpu(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    dt_softplus: bool,
    slots: Tensor,
    new_slots: Tensor | None,
    null_block_id: int,
    out: Tensor,
    num_accepted_tokens: Tensor | None,
    cu_seqlens: Tensor | None,
) -> None:
    _no_drafts(num_accepted_tokens)
    slots, new_slots = (one.flatten().long() for one in (slots, slots if new_slots is None else new_slots))
    dt = dt.float() if dt_bias is None else dt.float() + dt_bias
    dt = (functional.softplus(dt) if dt_softplus else dt)[..., None]
    b, c = (_by_head(one, x.shape[1]).transpose(0, 1)[:, :, None] for one in (b, c))
    new = state[slots] * (dt * a).exp() + dt * x[..., None] * b
    state[new_slots[slots != null_block_id]] = new[slots != null_block_id].to(state.dtype)
    out.copy_(_with_skip_and_gate((new * c).sum(-1), x, d, z))


def _with_skip_and_gate(y: Tensor, x: Tensor, d: Tensor | None, z: Tensor | None) -> Tensor:
    y = y if d is None else y + x * d.reshape(len(d), -1)
    return y if z is None else y * functional.silu(z.float())


def cpu_gdn_attention_core(
    mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, layer_name: Any
) -> None:
    """vLLM's own takes only 16-bit numbers."""
    from vllm.forward_context import get_forward_context
    from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

    context = get_forward_context()
    if context.attn_metadata is None:
        return
    layer = context.no_compile_layers[getattr(layer_name, "value", layer_name)]
    batch, (windows, matrices) = context.attn_metadata[layer.prefix], layer.kv_cache[:2]
    _no_drafts(batch.spec_sequence_masks)
    windows = windows if is_conv_state_dim_first() else windows.mT
    log_decay = -layer.A_log.float().exp() * functional.softplus(a.float() + layer.dt_bias)
    checkpoint, slots = getattr(batch, "checkpoint", None), batch.non_spec_state_indices_tensor.tolist()
    for row, (first, last) in enumerate(itertools.pairwise(batch.non_spec_query_start_loc.tolist())):
        window, matrix = windows[slots[row]].float().clone(), matrices[slots[row]].float().clone()
        if row >= batch.num_decodes and not batch.has_initial_state[row]:
            window.zero_(), matrix.zero_()
        # Where the state is to be stored, by the position that it has reached.
        stored = {first + checkpoint.offsets[row]: int(checkpoint.state_indices[row])} if checkpoint else {}
        stored[last] = slots[row]
        for start, end in itertools.pairwise(sorted({*range(first, last, _CHUNK), *stored})):
            conv = layer.conv1d
            mixed = _convolve(mixed_qkv[start:end].T, window, conv.weight, conv.bias, layer.activation).T
            inputs = (one[0] for one in layer.rearrange_mixed_qkv(mixed))
            core_attn_out[start:end] = _delta_rule(matrix, *inputs, b[start:end], log_decay[start:end])
            if slot := stored.get(end):
                windows[slot], matrices[slot] = window, matrix


def _delta_rule(state: Tensor, *inputs: Tensor) -> Tensor:
    """Each token writes only what the state does not yet give for its key."""
    queries, keys, values, b, log_decay = (_by_head(one, len(state)) for one in inputs)
    queries, keys = (one * (one.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for one in (queries, keys))
    (from_start, between), rate = _decays(log_decay), b.sigmoid()[..., None]
    lacking = rate * (values - from_start * keys @ state.mT)
    written = torch.linalg.solve_triangular(
        rate * keys @ keys.mT * between, lacking, upper=False, unitriangular=True
    )
    return _advance(state, queries * keys.shape[-1] ** -0.5, keys, written, log_decay).transpose(0, 1)


@functools.cache
def install() -> None:
    """Older releases lack some of these."""
    cpu_ops = "vllm._cpu_ops" if find_spec("vllm._cpu_ops") else "vllm._custom_ops"
    stand_ins = (
        *(causal_conv1d_update_cpu_vec, causal_conv1d_weight_pack),
        *(mamba_chunk_scan_fwd_cpu, selective_state_update_cpu),
    )
    for function in stand_ins:
        if hasattr(import_module(cpu_ops), function.__name__):
            stand_in(f"{cpu_ops}:{function.__name__}", function)
    if find_spec(_DELTA_NET):
        stand_in(f"{_DELTA_NET}:cpu_gdn_attention_core", cpu_gdn_attention_core)
