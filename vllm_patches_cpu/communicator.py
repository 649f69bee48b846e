"""The two collectives that experts need under data parallelism, which vLLM's CPU communicator lacks."""

import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class TorchCommunicator(CpuCommunicator):
    """`sizes` is each rank's length along `dim`. None means that they are equal."""

    def all_gatherv(
        self, input_: torch.Tensor | list[torch.Tensor], dim: int = 0, sizes: list[int] | None = None
    ) -> torch.Tensor | list[torch.Tensor]:
        if isinstance(input_, list):
            return [self.all_gatherv(one, dim, sizes) for one in input_]
        sizes = sizes or [input_.shape[dim]] * self.world_size
        # Gloo gathers equal shapes only, so each rank adds its part to zeros.
        shape = list(input_.shape)
        shape[dim] = sum(sizes)
        whole = input_.new_zeros(shape)
        whole.split(sizes, dim)[self.rank_in_group].copy_(input_)
        return self.all_reduce(whole)

    def reduce_scatterv(
        self, input_: torch.Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> torch.Tensor:
        total = self.all_reduce(input_.clone(memory_format=torch.contiguous_format))
        parts = total.split(sizes or total.shape[dim] // self.world_size, dim)
        return parts[self.rank_in_group].contiguous()
