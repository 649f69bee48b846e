"""Torch stand-ins for the sampler's Triton kernels, and the installation of every stand-in."""

import functools
import hashlib
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from vllm_patches_cpu import batch_kernels, experts, grammar, interpreter, offloading, table_kernels
from vllm_patches_cpu.changes import replace, wrap
from vllm_patches_cpu.stand_in import where_it_fits

_FEW_ROWS = 32
# A linear layer with at least this many outputs is taken to give the logits.
_LARGE_VOCABULARY = 30_000
_RUNNER = "vllm.v1.worker.gpu"
# Each stands in for the kernel `_<its name>_kernel` in this module of the runner.
STAND_INS: dict[Callable[..., None], str] = {
    batch_kernels.prepare_prefill_inputs: "input_batch",
    batch_kernels.prepare_pos_seq_lens: "input_batch",
    batch_kernels.combine_sampled_and_draft_tokens: "input_batch",
    batch_kernels.get_num_sampled_and_rejected: "input_batch",
    batch_kernels.post_update: "input_batch",
    table_kernels.apply_write: "buffer_utils",
    table_kernels.gather_block_tables: "block_table",
    table_kernels.compute_slot_mappings: "block_table",
}


def gumbel_sample(
    original: Callable[..., torch.Tensor],
    logits: torch.Tensor,
    expanded_idx_mapping: torch.Tensor,
    temperature: torch.Tensor,
    seed: torch.Tensor,
    pos: torch.Tensor,
    apply_temperature: bool,
    *args: Any,
    **kwargs: Any,
) -> torch.Tensor:
    """As on a GPU, the noise depends on a request's seed and position alone. It is not the same noise."""
    if any(value is True or torch.is_tensor(value) for value in (*args, *kwargs.values())):
        # Drafting, a bias and float64 are rare, and left to the interpreter.
        common = (logits, expanded_idx_mapping, temperature, seed, pos, apply_temperature)
        return original(*common, *args, **kwargs)
    # NumPy's argmax is many times faster than torch's.
    sampled = torch.from_numpy(logits.float().numpy().argmax(-1))
    temperatures = temperature[expanded_idx_mapping]
    for row in temperatures.nonzero().flatten().tolist():
        # Torch's CPU generator keeps only 32 bits of its seed, so mix first.
        name = f"{seed[expanded_idx_mapping[row]].item()} {pos[row].item()}".encode()
        generator = torch.Generator().manual_seed(int.from_bytes(hashlib.sha256(name).digest()[:4], "big"))
        noise = torch.empty(logits.shape[1]).exponential_(generator=generator).log()
        sampled[row] = (
            logits[row].float() / (temperatures[row] if apply_temperature else 1) - noise
        ).argmax()
    return sampled


def token_logprobs(original: Any, logits: torch.Tensor, token_ids: torch.Tensor) -> torch.Tensor:
    return logits.float().log_softmax(-1).gather(-1, token_ids.long())


def linear(original: Any, layer: Any, x: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> Any:
    """For the logits of a few rows, torch is up to three times as fast with the large matrix on the left."""
    is_for_logits = len(weight) >= _LARGE_VOCABULARY and not torch.compiler.is_compiling()
    if is_for_logits and bias is None and x.ndim == 2 and 1 < len(x) <= _FEW_ROWS:
        return (weight @ x.T).T.contiguous()
    return original(layer, x, weight, bias)


class Ranks:
    """Launched as a kernel is: `kernel[grid](...)`."""

    def __getitem__(self, grid: Any) -> "Ranks":
        return self

    def __call__(
        self, ranks: torch.Tensor, logits: torch.Tensor, _: int, ids: torch.Tensor, *args: Any, **kwargs: Any
    ) -> None:
        ranks.copy_((logits >= logits.gather(1, ids.view(-1, 1))).sum(1))


@functools.cache
def install() -> None:
    interpreter.install()
    offloading.install_copies()
    wrap("vllm.model_executor.layers.utils:cpu_unquantized_gemm", linear)
    wrap("vllm.v1.worker.gpu.sample.gumbel:gumbel_sample", gumbel_sample)
    wrap("vllm.v1.worker.gpu.sample.logprob:compute_token_logprobs", token_logprobs)
    replace("vllm.v1.worker.gpu.sample.logprob:_ranks_kernel", lambda kernel: Ranks())
    replace(f"{_RUNNER}.structured_outputs:_apply_grammar_bitmask_kernel", grammar.where_it_fits)
    for function, module in STAND_INS.items():
        name = f"_{function.__name__}_kernel"
        if hasattr(import_module(f"{_RUNNER}.{module}"), name):
            replace(f"{_RUNNER}.{module}:{name}", functools.partial(where_it_fits, function))
    cpu_ops = "vllm._cpu_ops" if find_spec("vllm._cpu_ops") else "vllm._custom_ops"
    wrap(f"{cpu_ops}:cpu_prepack_moe_weight", experts.prepack)
    wrap(f"{cpu_ops}:cpu_fused_moe", experts.fused_moe)
