"""vLLM's kernels that move a hybrid model's states and clear its blocks, which are slow when interpreted."""

import ctypes
import functools
import itertools
from importlib.metadata import version
from typing import Any

from packaging.version import Version
from torch import Tensor

from vllm_patches_cpu.batch_kernels import Grid
from vllm_patches_cpu.changes import replace, wrap
from vllm_patches_cpu.stand_in import Array, where_it_fits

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


def _zero_kv_blocks(
    grid: Grid,
    seg_addrs: Array,
    seg_block_strides: Array,
    seg_page_sizes: Array,
    block_ids: Array,
    block_size: int,
) -> None:
    """Strides and sizes count words of 4 bytes."""
    for block, segment in itertools.product(block_ids[: grid[0]].tolist(), range(grid[1])):
        address = int(seg_addrs[segment]) + 4 * block * int(seg_block_strides[segment])
        ctypes.memset(address, 0, 4 * int(seg_page_sizes[segment]))


@functools.cache
def install() -> None:
    if Version(version("vllm")) < _SINCE:
        return
    replace("vllm.v1.worker.utils:_zero_kv_blocks_kernel", functools.partial(where_it_fits, _zero_kv_blocks))
    # The others are launched only for the requests that may have a state to move, and in one piece.
    replace(f"{_MODULE}:_TEMPORAL_TILES", lambda _: 1)
    wrap(f"{_MODULE}:MambaSpecDecodeGPUContext.run_fused_precopy", _before_a_pass)
    wrap(f"{_MODULE}:MambaSpecDecodeGPUContext.run_fused_postprocess_align", _after_a_pass)
