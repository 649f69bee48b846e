"""Attention over shared blocks against vLLM's Triton attention over copies. `benchmarks.kernel` runs this."""

import functools
import statistics
import time
from collections.abc import Callable

import torch
import triton.testing

from vllm_patches.spans.features.sharing.shifts import Batch, Rotation, ShiftTable, rotate_shared_keys
from vllm_patches.spans.features.sharing.triton_attention import attend
from vllm_patches.spans.kv.rope import Rope
from vllm_patches.spans.messages import SharedBlocks

BLOCK, GROUP, TARGET = 16, 4, 1.15
# Rows, queries in each, and stretches of shared blocks: as at gap 32, and as after a probe.
CASES = [(1, 1, 8), (32, 1, 8), (32, 1, 48), (8, 32, 8), (1, 512, 8), (1, 512, 48)]


def _seconds(work: Callable[[], object], device: torch.device, repeats: int) -> float:
    if device.type == "cuda":
        # In a graph, as vLLM decodes. Otherwise the time would be Python's.
        return float(triton.testing.do_bench_cudagraph(work, rep=repeats, return_mode="median")) / 1e3
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds)


def measure(
    case: tuple[int, int, int],
    shape: tuple[int, int, int],
    stored_as: torch.dtype,
    device: torch.device,
    repeats: int,
) -> tuple[float, float, float]:
    """Our seconds, vLLM's seconds, and the relative difference of the results.

    Each row has blocks of its own on both sides, so ours gains nothing from the GPU's cache.
    """
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention
    from vllm.v1.kv_cache_interface import KVQuantMode

    (rows, count, stretches), (length, heads, size) = case, shape
    count, is_fp8 = min(count, length // 4), stored_as.itemsize == 1
    dtype, num_blocks = torch.bfloat16 if is_fp8 else stored_as, -(-length // BLOCK)
    every = max((length - count) // BLOCK // stretches, 3)
    firsts = range(2, (length - count) // BLOCK - every + 3, every)
    shared = tuple(SharedBlocks(first, every - 2, 100 * first + 3) for first in firsts)
    rope = Rope(tuple(5e5 ** (-2 * i / size) for i in range(size // 2)))
    one_row = torch.randn(num_blocks, BLOCK, heads, 2 * size).to(stored_as).float()
    rotated = one_row.clone()
    rotate_shared_keys(rotated[..., :size], rope, shared)
    cache, copies = (one.to(device).repeat(rows, 1, 1, 1).to(stored_as) for one in (one_row, rotated))

    integers = functools.partial(torch.arange, dtype=torch.int32, device=device)
    tables = integers(rows * num_blocks).view(rows, -1)
    batch = Batch(integers(rows + 1) * count, integers(rows) * 0 + length, tables, count)
    shifts, rotation, one = (
        ShiftTable(rows, num_blocks, device),
        Rotation(size, device),
        torch.ones((), device=device),
    )
    shifts.write(1, shared)
    shifts.set_batch([1] * rows)
    rotation.set(rope)
    queries = torch.randn(rows * count, GROUP * heads, size, device=device).to(dtype)
    ours, theirs, scale = torch.empty_like(queries), torch.empty_like(queries), size**-0.5
    # What vLLM's metadata builder gives its kernel for splitting the keys of a small batch.
    threshold, segments = 128 // heads, (128 // heads, GROUP * heads, 16)
    work = (
        functools.partial(
            attend, ours, queries, cache.transpose(1, 2), batch, shifts, rotation, scale, (one, one)
        ),
        functools.partial(
            unified_attention,
            queries,
            *copies.split(size, -1),
            theirs,
            cu_seqlens_q=batch.query_start_loc,
            max_seqlen_q=count,
            seqused_k=batch.seq_lens,
            max_seqlen_k=length,
            softmax_scale=scale,
            causal=True,
            window_size=(-1, -1),
            block_table=tables,
            softcap=0,
            q_descale=None,
            k_descale=one.expand(rows, heads),
            v_descale=one.expand(rows, heads),
            kv_quant_mode=KVQuantMode.FP8_PER_TENSOR if is_fp8 else KVQuantMode.NONE,
            seq_threshold_3D=threshold,
            num_par_softmax_segments=16,
            softmax_segm_output=torch.empty(*segments, triton.next_power_of_2(size), device=device),
            softmax_segm_max=torch.empty(segments, device=device),
            softmax_segm_expsum=torch.empty(segments, device=device),
        ),
    )
    seconds = [_seconds(call, device, repeats) for call in work]
    return seconds[0], seconds[1], ((ours - theirs).float().norm() / theirs.float().norm()).item()


def compare(
    length: int, heads: int, size: int, stored_as: torch.dtype, device: torch.device, repeats: int
) -> int:
    """The exit status."""
    worst = 0.0
    print("rows  queries  stretches   shared ms     vLLM ms   ratio  difference")
    for case in CASES:
        ours, theirs, error = measure(case, (length, heads, size), stored_as, device, repeats)
        worst = max(worst, ours / theirs)
        times = f"{ours * 1e3:12.3f}{theirs * 1e3:12.3f}{ours / theirs:8.2f}"
        print(f"{case[0]:4}{min(case[1], length // 4):9}{case[2]:11}{times}{error:12.1e}")
    print(f"The target of {TARGET} is {'met' if worst <= TARGET else 'MISSED'}.")
    return int(worst > TARGET)
