"""The splice against a plain copy of the same bytes, on a GPU. It needs only torch and Triton.
With --attention: attention over shared blocks against vLLM's Triton attention over copies, which needs vLLM.
With --scoring: a probe's scores by the kernel against torch, for a question of 64 tokens.

python -m benchmarks.kernel [--tokens 4000] [--layers 32] [--heads 8] [--head-size 128] [--dtype bfloat16]
"""

import argparse
import functools
import random
import statistics
import sys
import time
from collections.abc import Callable

import torch

from vllm_patches.spans.kv.layout import Declared, Layer, recognise
from vllm_patches.spans.kv.moves import moves
from vllm_patches.spans.kv.rope import Rope
from vllm_patches.spans.kv.torch_splice import TorchSplicer
from vllm_patches.spans.kv.triton_splice import TritonSplicer
from vllm_patches.spans.messages import Copy, Step
from vllm_patches.spans.worker import scoring
from vllm_patches.spans.worker.triton_scoring import TritonScoring

BLOCK, SPAN, GAP = 64, 500, 32
# Tokens, and query heads for each KV head.
QUESTION, GROUP = 64, 4


def median_seconds(work: Callable[[], object], device: torch.device, repeats: int) -> float:
    seconds = []
    for _ in range(repeats + 1):
        torch.get_device_module(device).synchronize()
        started = time.perf_counter()
        work()
        torch.get_device_module(device).synchronize()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds[1:])


def time_scoring(layers: list[Layer], num_tokens: int, repeats: int) -> int:
    """Returns 1 if the two disagree."""
    later, device = layers[len(layers) // 2 :], layers[0].cache.device
    pages, kv_heads, _, width = later[0].cache.shape
    shapes = dict.fromkeys(later, scoring.Shape(0, GROUP * kv_heads))
    shape = (min(QUESTION, num_tokens), GROUP * kv_heads, width // 2)
    queries = {layer: torch.randn(shape, device=device) * (width // 2) ** -0.5 for layer in later}
    asking = scoring.Asking(queries, torch.randperm(pages * BLOCK, device=device)[None, :num_tokens], {})
    ways = {"torch": functools.partial(scoring.in_torch, shapes), "kernel": TritonScoring(shapes)}
    expected, found = (score(asking) for score in ways.values())
    difference = ((found - expected).norm() / expected.norm()).item()
    print(f"relative difference of the two scorings: {difference:.1e}")
    for label, score in ways.items():
        print(f"{label:8}{median_seconds(functools.partial(score, asking), device, repeats) * 1e3:9.3f} ms")
    return int(not difference < 0.03)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"tokens": 4000, "layers": 32, "heads": 8, "head-size": 128, "repeats": 30}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--dtype", default="bfloat16", help="a torch name, such as float8_e4m3fn")
    parser.add_argument(
        "--device", default="cuda", help="cpu, with TRITON_INTERPRET=1, only tries the script"
    )
    parser.add_argument("--attention", action="store_true")
    parser.add_argument("--scoring", action="store_true")
    arguments = parser.parse_args()
    device, size = torch.device(arguments.device), arguments.head_size
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU")
    if arguments.attention:
        from benchmarks.kernel_attention import compare

        shape = arguments.tokens, arguments.heads, size
        sys.exit(compare(*shape, getattr(torch, arguments.dtype), device, arguments.repeats))

    spans, per_span = max(arguments.tokens // SPAN, 1), -(-SPAN // BLOCK)
    ids = random.Random(0).sample(range(2 * spans * per_span), 2 * spans * per_span)
    sources = [(ids[n * per_span : (n + 1) * per_span],) for n in range(spans)]
    copies = [Copy(n * SPAN + GAP, (n + 1) * SPAN, GAP, source) for n, source in enumerate(sources)]
    steps = [Step((ids[spans * per_span :],), [], copies, False)]
    shape = (arguments.layers, len(ids), BLOCK, arguments.heads, 2 * size)
    pool = torch.randn(shape, device=device).to(getattr(torch, arguments.dtype))
    rope = Rope(tuple(5e5 ** (-2 * i / size) for i in range(size // 2)))
    declared = Declared(arguments.heads, size, size)
    layers = [Layer(*recognise(cache.transpose(1, 2), declared, BLOCK), rope=rope) for cache in pool]
    if arguments.scoring:
        sys.exit(time_scoring(layers, arguments.tokens, arguments.repeats))
    kernel, in_torch = TritonSplicer(layers), TorchSplicer(layers)
    batches = list(moves(steps, BLOCK))
    uploaded = [batch.to(device) for batch in batches]

    results = []
    for splice in (kernel, in_torch):
        for batch in batches:
            splice(batch)
        results.append(layers[-1].read(uploaded[-1].targets(0)))
    print(
        f"relative difference of the two splices: {(results[0] - results[1]).norm() / results[1].norm():.1e}"
    )

    size_in_bytes = spans * (SPAN - GAP) * pool[:, 0, 0].numel() * pool.element_size()
    plain = torch.empty(2, size_in_bytes, dtype=torch.uint8, device=device)
    work: dict[str, Callable[[], object]] = {
        "plain copy": lambda: plain[1].copy_(plain[0]),
        "kernel alone": lambda: [launch(batch) for batch in uploaded for launch in kernel.launches],
        "kernel, with its indices": lambda: [kernel(batch) for batch in moves(steps, BLOCK)],
        "torch": lambda: [in_torch(batch) for batch in moves(steps, BLOCK)],
    }
    seconds = {label: median_seconds(one, device, arguments.repeats) for label, one in work.items()}
    for label, took in seconds.items():
        ratio = took / seconds["plain copy"]
        print(f"{label:26}{took * 1e3:9.3f} ms {2 * size_in_bytes / took / 1e9:8.1f} GB/s {ratio:7.2f}x")
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
        kernel(batches[0])
        print(f"no host synchronisation on {torch.cuda.get_device_name(device)}")


if __name__ == "__main__":
    main()
