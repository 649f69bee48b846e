"""The Triton kernel, under Triton's interpreter where there is no GPU."""

import sys

import pytest

from tests.spans.helpers import Case, doc, engine, text
from vllm_patches.spans.messages import Copy, Step

pytestmark = pytest.mark.usefixtures("real_vllm")


@pytest.fixture
def correct_fp8(monkeypatch):
    """The interpreter drops the carry when it rounds to fp8, so that 127 becomes 64. A GPU does not."""
    import torch
    from triton.runtime import interpreter

    convert = interpreter._convert_float
    types = {"fp8e4nv": torch.float8_e4m3fn, "fp8e4b8": torch.float8_e4m3fnuz, "fp8e5": torch.float8_e5m2}

    def with_torch(values, source, target, rounding):
        if target.name not in types:
            return convert(values, source, target, rounding)
        return torch.from_numpy(values).to(types[target.name]).view(torch.uint8).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", with_torch)


@pytest.mark.usefixtures("correct_fp8")
@pytest.mark.parametrize(
    "dtype",
    [
        "float32",
        "float16",
        "bfloat16",
        "float8_e4m3fn",
        "float8_e4m3fn as bytes",
        "float8_e4m3fnuz",
        "float8_e5m2",
    ],
)
def test_kernel_matches_torch_and_touches_nothing_else(dtype, monkeypatch):
    import torch

    from tests.spans.kv.layers import DEVICE, make_layers, rope
    from vllm_patches.spans.kv import triton_caches, triton_splice
    from vllm_patches.spans.kv.moves import moves
    from vllm_patches.spans.kv.torch_splice import TorchSplicer

    dtype, _, as_bytes = dtype.partition(" ")
    if dtype == "float8_e4m3fnuz" and DEVICE.type == "cuda" and not torch.version.hip:
        pytest.skip("only AMD has this type")
    if as_bytes or DEVICE.type == "cpu":
        monkeypatch.setattr(triton_caches, "_has_e4m3", lambda: not as_bytes)
    ropes = [rope(12, 1e4), rope(12, 1e4, True), rope(12, 1e6), rope(5, 1e4, True), rope(5, 1e4), rope(0, 1)]
    copies = [Copy(3, 30, 5, ([2, 1], [7, 8])), Copy(31, 41, 0, ([1], [8]))]
    (batch,) = moves([Step(([5, 3, 4], [4, 6, 5]), [], copies, False)], 16)
    batch.shifts[:] = torch.tensor([-999_983, 1_000_003, 0, 17] * 10)[:37]
    before, by_torch, by_kernel = (make_layers(dtype, ropes) for _ in range(3))
    TorchSplicer(by_torch)(batch)
    splicer = triton_splice.TritonSplicer(by_kernel)
    splicer(batch)
    assert len(splicer.launches) == 5, "layers that differ only in frequencies share a launch"
    step = max(torch.finfo(getattr(torch, dtype)).eps, 1e-6)
    for old, expected, found in zip(before, by_torch, by_kernel, strict=True):
        everything = torch.arange(9 * 16, device=DEVICE)
        changed = (found.read(everything) != old.read(everything)).flatten(1).any(1).nonzero().flatten()
        assert changed.tolist() == sorted(batch.targets(old.group).tolist())
        torch.testing.assert_close(
            found.read(everything), expected.read(everything), rtol=step, atol=1e-3 + step
        )


def test_all_256_e4m3_bytes_decode_as_in_torch_and_encode_back():
    import torch

    from tests.spans.kv.e4m3_kernels import convert

    every_byte = torch.arange(256).to(torch.uint8)
    numbers, expected = convert(every_byte), every_byte.view(torch.float8_e4m3fn).float()
    torch.testing.assert_close(numbers, expected, rtol=0, atol=0, equal_nan=True)
    assert convert(numbers).tolist() == every_byte.tolist()


def test_e4m3_rounds_as_torch_does_at_every_tie_and_saturates():
    import torch

    from tests.spans.kv.e4m3_kernels import convert

    exact = torch.arange(127).to(torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (exact[1:] + exact[:-1]) / 2
    edges = torch.cat([exact, ties, torch.tensor([1e-42, 464, 480, 1e30, torch.inf])])
    anywhere = 2 ** (26 * torch.rand(20_000, generator=torch.Generator().manual_seed(0)) - 14)
    numbers = torch.cat([edges, edges.nextafter(edges + 1), edges.nextafter(edges - 1), anywhere])
    numbers = torch.cat([numbers, -numbers])
    assert torch.equal(convert(numbers), numbers.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8))


def test_a_kernel_that_fails_the_self_check_gives_way_to_torch(tiny, reference, log, monkeypatch):
    monkeypatch.setattr("vllm_patches.spans.worker.self_check.KERNEL_DEVICES", ("cpu", "cuda"))
    monkeypatch.setattr("vllm_patches.spans.kv.triton_splice.fixed_point", lambda frequency: 0)
    case = Case.of(text(0, 9), doc(1, 60), text(2, 5))
    with engine(tiny("llama")) as llm:
        assert reference.error(case.run(llm, 0), case.spans, 0) < 1e-3
    (warning,) = (line for line in log if line.startswith("WARNING"))
    assert "using the torch splice" in warning


def test_the_gpu_benchmark_runs_under_the_interpreter(monkeypatch, capsys):
    from benchmarks import kernel

    small = "--device cpu --tokens 500 --layers 1 --heads 1 --head-size 16 --repeats 1 --dtype float32"
    monkeypatch.setattr(sys, "argv", ["kernel", *small.split()])
    kernel.main()
    difference, *timings = capsys.readouterr().out.splitlines()
    assert float(difference.split()[-1]) < 1e-5
    assert len(timings) == 4
