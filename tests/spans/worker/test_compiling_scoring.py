"""The scoring kernel, compiled for real GPUs. None is needed."""

import pytest

from tests.spans.kv.compiling import compile_cases

# From the GPU, the cache's type and its style, to the instruction for matrix products.
CASES = {
    "sm_80 float16 plain": "mma.sync",
    "sm_80 float8_e4m3fn plain": "mma.sync",
    "sm_90 bfloat16 plain": "wgmma",
    "sm_90 bfloat16 shared": "wgmma",
    "sm_90 float8_e4m3fn latent": "wgmma",
    "gfx942 bfloat16 plain": "v_mfma",
}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    return compile_cases("tests.spans.worker.compile_scoring", CASES, tmp_path_factory.mktemp("triton"))


@pytest.mark.parametrize("case", CASES)
def test_any_prompt_takes_the_same_two_kernels_which_use_matrix_units_and_fit(compiled, case):
    found = compiled[case]
    assert (found["launches"], found["compiled"], found["spilled_bytes"]) == ([2, 2, 2], 2, 0)
    assert CASES[case] in found["assembly"]
    # What gfx942 has, which is the least.
    assert found["shared_memory"] <= 64 << 10
