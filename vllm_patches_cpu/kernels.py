"""Torch stand-ins for the Triton kernels that take longest when interpreted, and their installation."""

import functools
import hashlib
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch

from vllm_patches_cpu import experts, interpreter
from vllm_patches_cpu.changes import replace, wrap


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
    sampled = logits.argmax(-1)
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


class Ranks:
    """Launched as a kernel is: `kernel[grid](...)`."""

    def __getitem__(self, grid: Any) -> "Ranks":
        return self

    def __call__(
        self, ranks: torch.Tensor, logits: torch.Tensor, _: int, ids: torch.Tensor, *args: Any, **kwargs: Any
    ) -> None:
        ranks.copy_((logits >= logits.gather(1, ids.view(-1, 1))).sum(1))


class Writes:
    """Copies runs of values into a table's rows. Writes to several tables at once go to the interpreter."""

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        def launch(table: torch.Tensor, stride: Any, *args: Any, **kwargs: Any) -> None:
            if kwargs.get("MULTI_GROUP"):
                self.kernel[grid](table, stride, *args, **kwargs)
                return
            rows, starts, values, ends = args[:4]
            cells, first = table.view(-1), 0
            for row, start, end in zip(*(x[: grid[0]].tolist() for x in (rows, starts, ends)), strict=True):
                cells.narrow(0, row * stride + start, end - first).copy_(values[first:end])
                first = end

        return launch


@functools.cache
def install() -> None:
    interpreter.install()
    wrap("vllm.v1.worker.gpu.sample.gumbel:gumbel_sample", gumbel_sample)
    wrap("vllm.v1.worker.gpu.sample.logprob:compute_token_logprobs", token_logprobs)
    replace("vllm.v1.worker.gpu.sample.logprob:_ranks_kernel", lambda kernel: Ranks())
    replace("vllm.v1.worker.gpu.buffer_utils:_apply_write_kernel", Writes)
    cpu_ops = "vllm._cpu_ops" if find_spec("vllm._cpu_ops") else "vllm._custom_ops"
    wrap(f"{cpu_ops}:cpu_prepack_moe_weight", experts.prepack)
    wrap(f"{cpu_ops}:cpu_fused_moe", experts.fused_moe)
