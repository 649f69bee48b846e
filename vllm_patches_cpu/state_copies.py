"""vLLM's kernels that move recurrent states. Interpreted, they are slow even with nothing to move."""

import functools
from importlib.metadata import version
from typing import Any

from packaging.version import Version
from torch import Tensor

from vllm_patches_cpu.changes import replace, wrap

_MODULE = "vllm.v1.worker.mamba_utils"
_SINCE = Version("0.36")


def _before_a_pass(
    original: Any, self: Any, num_reqs: int, targets: Tensor, sources: Tensor, biases: Tensor, rows: Tensor
) -> None:
    rows = rows[:num_reqs]
    rows = rows[(sources[rows] >= 0) & (sources[rows] != targets[rows])]
    original(self, len(rows), targets, sources, biases, rows)


def _after_a_pass(
    original: Any, self: Any, num_reqs: int, accepted: Tensor, places: Tensor, computed: Tensor, rows: Tensor
) -> None:
    """A state is only ever stored at a block's end."""
    rows = rows[:num_reqs]
    rows = rows[(accepted[rows] != 1) | (computed[rows] % self.block_size == 0)]
    original(self, len(rows), accepted, places, computed, rows)


@functools.cache
def install() -> None:
    """Launches them only for the requests that may have a state to move, and in one piece."""
    if Version(version("vllm")) < _SINCE:
        return
    replace(f"{_MODULE}:_TEMPORAL_TILES", lambda _: 1)
    wrap(f"{_MODULE}:MambaSpecDecodeGPUContext.run_fused_precopy", _before_a_pass)
    wrap(f"{_MODULE}:MambaSpecDecodeGPUContext.run_fused_postprocess_align", _after_a_pass)
