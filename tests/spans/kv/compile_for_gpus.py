"""Compiles the kernel for GPUs that are not here, and prints what came out as JSON.

It is a program of its own because Triton cannot both interpret and compile in one process. Only the driver is
a stand-in: arguments are specialised, and kernels cached, by Triton's own launcher.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from vllm_patches.spans.kv.layout import Declared, Layer, Layout, recognise
from vllm_patches.spans.kv.moves import moves
from vllm_patches.spans.kv.rope import Rope
from vllm_patches.spans.kv.triton_splice import TritonSplicer, splice_kernel
from vllm_patches.spans.messages import Copy, Step

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
ROPES = {"halves": Rope((0.5,) * 64), "interleaved": Rope((0.5,) * 24, True), "none": Rope()}
# Triton would compile again for a count of 1 or a multiple of 16, or for rows that these leave unaligned.
TOKEN_COUNTS = (63, 1, 16, 2, 4096)


def pretend(gpu):
    driver = SimpleNamespace(
        get_current_device=lambda: gpu,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: TARGETS[gpu],
    )
    triton.runtime.driver.set_active(driver)


def spilled_bytes(kernel):
    """What its registers do not hold."""
    if "amdgcn" in kernel.asm:
        return int(re.search(r"ScratchSize: (\d+)", kernel.asm["amdgcn"])[1])
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx := kernel.asm["ptx"])
        target = re.search(r"\.target (\w+)", ptx)[1]
        command = [triton.knobs.nvidia.ptxas.path, "-v", f"--gpu-name={target}", "kernel.ptx"]
        report = subprocess.check_output(command, cwd=folder, stderr=subprocess.STDOUT, text=True)
    return int(re.search(r"(\d+) bytes spill stores", report)[1])


def compile_for(gpu, dtype, style):
    pretend(gpu)
    # A storage for each layer, as in vLLM's extensible cache.
    caches = [torch.zeros(2, 8, 16, 256, dtype=getattr(torch, dtype)) for _ in range(2)]
    if style == "rotary_last":
        layout = Layout((range(192), range(192, 256)), rotary=range(192, 256))
        layers = [Layer(cache, layout, rope=Rope((0.5,) * 32, True)) for cache in caches]
    elif style == "latent":
        caches = [cache.new_zeros(2, 64, 576) for cache in caches]
        declared = Declared(1, 576, 0, latent_size=512)
        layers = [Layer(*recognise(cache, declared, 64), rope=Rope((0.5,) * 32, True)) for cache in caches]
    else:
        layers = [Layer(*recognise(cache, Declared(8, 128, 128), 16), rope=ROPES[style]) for cache in caches]
    splicer, kernels, compilations = TritonSplicer(layers), [], []

    def without_launching(*args, warmup, **kwargs):
        kernels.append(type(splice_kernel).run(splice_kernel, *args, warmup=True, **kwargs))

    splice_kernel.run = without_launching
    # The hook that vLLM's JIT monitor sets.
    triton.knobs.runtime.jit_post_compile_hook = lambda **kwargs: compilations.append(kwargs["key"])
    table = ([0] * 256,)
    for count in TOKEN_COUNTS:
        splicer(*moves([Step(table, [], [Copy(0, count, 0, table)], False)], 16))
    code = kernels[0].asm
    return {
        "compilations": len(compilations),
        "binary_bytes": len(kernels[0].kernel),
        "ir": code["ttgir"],
        "assembly": code["amdgcn" if gpu == "gfx942" else "ptx"],
    }


if __name__ == "__main__":
    print(json.dumps({case: compile_for(*case.split()) for case in sys.argv[1:]}))
