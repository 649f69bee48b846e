"""The kernel for attention over shared blocks, compiled for real GPUs. None is needed."""

import json
import os
import subprocess
import sys

import pytest

# From the GPU, the model's and the cache's type and the kind of step, to the instruction for matrix products.
CASES = {
    "sm_80 float16 float16 prefill": "mma.sync",
    "sm_80 bfloat16 bfloat16 decode": "mma.sync",
    "sm_90 bfloat16 bfloat16 prefill": "wgmma",
    "sm_90 bfloat16 float8_e4m3fn decode": "mma.sync",
    "gfx942 bfloat16 bfloat16 prefill": "v_mfma",
    "gfx942 float16 float8_e4m3fnuz decode": "v_mfma",
}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton"))}
    command = [sys.executable, "-m", "tests.spans.features.sharing.compile_attention", *CASES]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("case", CASES)
def test_it_compiles_once_for_all_batches_uses_matrix_units_and_fits_in_shared_memory(compiled, case):
    found = compiled[case]
    assert found["kernels"] == ["attention_kernel"] + ["merge_kernel"] * case.endswith("decode")
    assert CASES[case] in found["assembly"]
    # What gfx942 has, which is the least.
    assert found["shared_memory"] <= 64 << 10
