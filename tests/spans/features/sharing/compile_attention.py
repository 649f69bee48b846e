"""Compiles the attention kernels for GPUs that are not here, as `compile_for_gpus.py` does the splice."""

import json
import sys

import torch

from tests.spans.kv.compile_for_gpus import pretend, spilled_bytes
from vllm_patches.spans.features.sharing.shifts import Batch, Rotation, ShiftTable
from vllm_patches.spans.features.sharing.triton_attention import attend, attention_kernel, merge_kernel

# Rows, and tokens in each. The first is the self-check's. The others must need nothing more.
SHAPES = {"prefill": [(1, 9), (16, 32), (3, 1000)], "decode": [(1, 1), (16, 1), (64, 2)]}


def compile_for(gpu, dtype, stored_as, kind, head_size=128):
    size = int(head_size)
    pretend(gpu)
    compiled, cpu = {}, torch.device("cpu")
    for kernel in (attention_kernel, merge_kernel):

        def without_launching(*args, warmup, kernel=kernel, **kwargs):
            found = type(kernel).run(kernel, *args, warmup=True, **kwargs)
            compiled[found.hash] = found

        kernel.run = without_launching
    cache = torch.zeros(4, 16, 8, 2 * size, dtype=getattr(torch, stored_as)).transpose(1, 2)
    for rows, tokens in SHAPES[kind]:
        queries = torch.zeros(rows * tokens, 32, size, dtype=getattr(torch, dtype))
        lists = (torch.zeros(shape, dtype=torch.int32) for shape in (rows + 1, rows, (rows, tokens + 4)))
        tables = Batch(*lists, tokens), ShiftTable(rows, tokens + 4, cpu), Rotation(size, cpu)
        attend(queries, queries, cache, *tables, 0.1, (torch.ones(()), torch.ones(())))
    first = next(iter(compiled.values()))
    return {
        "kernels": [one.name for one in compiled.values()],
        "shared_memory": first.metadata.shared,
        "spilled_bytes": max(map(spilled_bytes, compiled.values())),
        "assembly": first.asm["amdgcn" if gpu == "gfx942" else "ptx"],
    }


if __name__ == "__main__":
    print(json.dumps({case: compile_for(*case.split()) for case in sys.argv[1:]}))
