"""The kernel for attention over shared blocks, compiled for real GPUs. None is needed."""

import pytest

from tests.spans.kv.compiling import compile_cases

# From the GPU, the model's and the cache's type and the kind of step, to the instruction for matrix products.
CASES = {
    "sm_80 float16 float16 prefill": "mma.sync",
    "sm_80 bfloat16 bfloat16 decode": "mma.sync",
    "sm_90 bfloat16 bfloat16 prefill": "wgmma",
    "sm_90 bfloat16 float8_e4m3fn decode": "mma.sync",
    "sm_90 bfloat16 bfloat16 decode": "mma.sync",
    "sm_90 bfloat16 float8_e4m3fn prefill": "wgmma",
    "sm_90 float16 float16 prefill 64": "wgmma",
    "sm_90 bfloat16 bfloat16 prefill 256": "mma.sync",
    "gfx942 bfloat16 bfloat16 prefill": "v_mfma",
    "gfx942 float16 float8_e4m3fnuz decode": "v_mfma",
}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    return compile_cases(
        "tests.spans.features.sharing.compile_attention", CASES, tmp_path_factory.mktemp("triton")
    )


@pytest.mark.parametrize("case", CASES)
def test_it_compiles_once_for_all_batches_uses_matrix_units_and_fits_in_shared_memory(compiled, case):
    found = compiled[case]
    assert found["kernels"] == ["attention_kernel"] + ["merge_kernel"] * case.endswith("decode")
    assert CASES[case] in found["assembly"]
    # What gfx942 has, which is the least.
    assert found["shared_memory"] <= 64 << 10


@pytest.mark.parametrize("case", [case for case in CASES if case.startswith("sm_90")])
def test_no_variant_spills_on_sm_90(compiled, case):
    assert compiled[case]["spilled_bytes"] == 0
