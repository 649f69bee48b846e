"""The torch splice's peak memory beyond the pool, by prompt length. Linux only.

python -m benchmarks.memory
"""

import ctypes
import re
import sys
from pathlib import Path

import torch

from vllm_patches.spans.kv import torch_splice as splice
from vllm_patches.spans.kv.layout import Declared, Layer, recognise
from vllm_patches.spans.kv.moves import moves
from vllm_patches.spans.kv.rope import Rope
from vllm_patches.spans.messages import Copy, Step

TARGET_MIB = 64
BLOCK, LONGEST = 16, 1 << 18


def resident_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def main() -> int:
    # Freed memory goes straight back, so that what is resident is what is in use. -3 is M_MMAP_THRESHOLD.
    ctypes.CDLL(None).mallopt(-3, 1 << 16)
    blocks = list(range(2 * LONGEST // BLOCK))
    # One layer of Llama 3 8B. Layers are spliced one after another, so their number does not matter.
    cache = torch.ones(len(blocks), 8, BLOCK, 256, dtype=torch.bfloat16)
    layers = [Layer(*recognise(cache, Declared(8, 128, 128), BLOCK), rope=Rope((0.5,) * 64))]
    worst = 0.0
    for label, chunk in (("a CPU's chunks", splice.CPU_CHUNK_BYTES), ("a GPU's chunks", splice.CHUNK_BYTES)):
        splicer = splice.TorchSplicer(layers, chunk)
        for tokens in (4096, 32768, LONGEST):
            step = Step(
                (blocks[len(blocks) // 2 :],), [], [Copy(7, tokens, 3, (blocks[: tokens // BLOCK],))], False
            )
            Path("/proc/self/clear_refs").write_text("5")
            before = resident_mib("VmRSS")
            for batch in moves([step], BLOCK):
                splicer(batch)
            peak = resident_mib("VmHWM") - before
            worst = max(worst, peak)
            print(f"{label}, {tokens:7} tokens: {peak:5.1f} MiB")
    print(f"target {TARGET_MIB} MiB, {'met' if worst <= TARGET_MIB else 'MISSED'}")
    return int(worst > TARGET_MIB)


if __name__ == "__main__":
    sys.exit(main())
