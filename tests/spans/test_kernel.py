"""The Triton kernel under Triton's interpreter, and compiled for a GPU that is not here."""

import os
import subprocess
import sys

import pytest

from tests.spans.helpers import Case, doc, engine, text
from vllm_patches.spans.planning.step import Copy, Step

pytestmark = pytest.mark.usefixtures("real_vllm")


def make_layers(dtype, ropes, key_size=24, value_size=40):
    """Views into one buffer, slots before heads, in two groups."""
    import torch

    from vllm_patches.spans.kv.torch_splice import Layer

    torch.manual_seed(0)
    buffer = (100 * torch.randn(9, len(ropes), 16, 3, key_size + value_size)).clamp(-440, 440)
    buffer = buffer.to(getattr(torch, dtype))
    return [Layer(buffer[:, n].transpose(1, 2), key_size, n % 2, rope) for n, rope in enumerate(ropes)]


def rope(pairs, base, interleaved=False):
    from vllm_patches.spans.kv.rope import Rope

    return Rope(tuple(base ** (-i / pairs) for i in range(pairs)), interleaved)


@pytest.fixture
def correct_rounding(monkeypatch):
    """The interpreter drops the carry when it rounds to fp8, so that 127 becomes 64. A GPU does not."""
    import torch
    from triton.runtime import interpreter

    convert, types = interpreter._convert_float, {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}

    def with_torch(values, source, target, rounding):
        if target.name not in types:
            return convert(values, source, target, rounding)
        return torch.from_numpy(values).to(types[target.name]).view(torch.uint8).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", with_torch)


@pytest.mark.usefixtures("correct_rounding")
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_kernel_matches_torch_and_touches_nothing_else(dtype):
    import torch

    from vllm_patches.spans.kv.moves import moves
    from vllm_patches.spans.kv.torch_splice import TorchSplicer
    from vllm_patches.spans.kv.triton_splice import TritonSplicer

    ropes = [rope(12, 1e4), rope(12, 1e4, True), rope(12, 1e6), rope(5, 1e4, True), rope(5, 1e4), rope(0, 1)]
    copies = [Copy(3, 30, 5, ([2, 1], [7, 8])), Copy(31, 41, 0, ([1], [8]))]
    (batch,) = moves([Step(([5, 3, 4], [4, 6, 5]), [], copies, False)], 16)
    batch[0] = torch.tensor([-999_983, 1_000_003, 0, 17] * 10)[:37]
    before, by_torch, by_kernel = (make_layers(dtype, ropes) for _ in range(3))
    TorchSplicer(by_torch)(batch)
    splicer = TritonSplicer(by_kernel)
    splicer(batch)
    assert len(splicer.launches) == 5, "layers that differ only in frequencies share a launch"
    step = max(torch.finfo(getattr(torch, dtype)).eps, 1e-6)
    for old, expected, found in zip(before, by_torch, by_kernel, strict=True):
        everything = torch.arange(9 * 16)
        changed = (found.read(everything) != old.read(everything)).flatten(1).any(1).nonzero().flatten()
        assert changed.tolist() == sorted(batch[2 + 2 * old.group].tolist())
        torch.testing.assert_close(
            found.read(everything), expected.read(everything), rtol=step, atol=1e-3 + step
        )


def test_a_far_turn_is_exact():
    import cmath

    import torch

    keys = torch.tensor([[[1.0, 0.5, 0.0, 2.0, 7.0]]])
    turning = rope(2, 1e4)
    turning.turn(keys, *turning.angles(torch.tensor([1_000_003])))
    first, second = cmath.exp(1_000_003j), (0.5 + 2j) * cmath.exp(10_000.03j)
    assert keys.flatten().tolist() == pytest.approx(
        [first.real, second.real, first.imag, second.imag, 7], abs=1e-6
    )


def test_long_copies_come_in_bounded_batches():
    import torch

    from vllm_patches.spans.kv.moves import moves

    blocks = list(range(10_000))
    batches = list(moves([Step((blocks[5000:],), [], [Copy(7, 70_007, 2, (blocks[:5000],))], False)], 16))
    assert [batch.shape[1] for batch in batches] == [32768, 32768, 4464]
    assert torch.cat(batches, 1)[2].tolist() == list(range(80_007, 150_007))


COMPILE = """
import torch, triton
from triton.backends.compiler import GPUTarget
from vllm_patches.spans.kv.triton_splice import Launch, splice_kernel
from vllm_patches.spans.kv.rope import Rope
from vllm_patches.spans.kv.torch_splice import Layer

for dtype, name, rope in [
    (torch.bfloat16, "bf16", Rope((0.5,) * 64)),
    (torch.float16, "fp16", Rope((0.5,) * 32, True)),
    (torch.float8_e4m3fn, "fp8e4nv", Rope((0.5,) * 64)),
    (torch.float8_e5m2, "fp8e5", Rope((0.5,) * 24, True)),
    (torch.float32, "fp32", Rope()),
]:
    constants = Launch([Layer(torch.zeros(2, 8, 16, 256, dtype=dtype), 128, 0, rope)]).constants
    signature = dict.fromkeys(splice_kernel.arg_names, "*i64") | dict.fromkeys(constants, "constexpr")
    signature.update(cache=f"*{name}", count="i32")
    source = triton.compiler.ASTSource(splice_kernel, signature, constants, {(0,): [["tt.divisibility", 16]]})
    compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32))
    ptx = compiled.asm["ptx"]
    print(name, len(compiled.asm["cubin"]) > 0, "sm_90" in ptx, "ld.global.v4" in ptx, "st.global.v4" in ptx)
"""


def test_kernel_compiles_for_sm_90_with_wide_loads_and_stores(tmp_path):
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", COMPILE], env=env, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    assert [line.split()[1:] for line in done.stdout.splitlines()] == [["True"] * 4] * 5


def test_a_kernel_that_fails_the_self_check_gives_way_to_torch(tiny, reference, log, monkeypatch):
    monkeypatch.setattr("vllm_patches.spans.worker.self_check.KERNEL_DEVICES", ("cpu",))
    monkeypatch.setattr("vllm_patches.spans.kv.triton_splice._fixed_point", lambda frequency: 0)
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
