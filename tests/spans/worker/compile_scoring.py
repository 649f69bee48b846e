"""Compiles the scoring kernel for GPUs that are not here, as `compile_for_gpus.py` does the splice."""

import json
import sys

import torch

from tests.spans.kv.compile_for_gpus import pretend, spilled_bytes
from vllm_patches.spans.kv.layout import Declared, Layer, recognise
from vllm_patches.spans.kv.rope import Rope
from vllm_patches.spans.worker.scoring import Asking, Shape
from vllm_patches.spans.worker.triton_scoring import TritonScoring, scoring_kernel

# Tokens of prompt, and of question.
SHAPES = ((63, 3), (16, 1), (16384, 64))


def compile_for(gpu, dtype, style):
    pretend(gpu)
    rope, launched = Rope((0.5,) * 32), []
    shape, declared = ((2, 64, 576), Declared(1, 576, 0, latent_size=512))
    if style != "latent":
        shape, declared = (2, 8, 64, 256), Declared(8, 128, 128)
    caches = [torch.zeros(shape, dtype=getattr(torch, dtype)) for _ in range(4)]
    layers = [Layer(*recognise(cache, declared, 64), rope=rope) for cache in caches]
    scoring = TritonScoring(dict.fromkeys(layers, Shape(0, 32)))

    def without_launching(*args, warmup, **kwargs):
        launched[-1].append(type(scoring_kernel).run(scoring_kernel, *args, warmup=True, **kwargs))

    scoring_kernel.run = without_launching
    for length, num_tokens in SHAPES:
        launched.append([])
        queries = dict.fromkeys(layers, torch.zeros(num_tokens, 32, declared.head_size))
        angles = {rope: rope.angles(torch.arange(length))} if style == "shared" else {}
        scoring(Asking(queries, torch.zeros(1, length, dtype=torch.int64), angles))
    return {
        "launches": [len(some) for some in launched],
        "compiled": len({kernel.hash for some in launched for kernel in some}),
        "shared_memory": max(kernel.metadata.shared for kernel in launched[0]),
        "spilled_bytes": max(map(spilled_bytes, launched[0])),
        "assembly": launched[0][0].asm["amdgcn" if gpu == "gfx942" else "ptx"],
    }


if __name__ == "__main__":
    print(json.dumps({case: compile_for(*case.split()) for case in sys.argv[1:]}))
