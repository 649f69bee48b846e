"""The Triton kernel, compiled for real GPUs. None is needed."""

import re

import pytest

from tests.spans.kv.compiling import compile_cases

# Every GPU gets bfloat16 and its own e4m3. The other types and styles are spread among them.
NVIDIA = [
    "sm_80 bfloat16 halves",
    "sm_80 float8_e4m3fn halves",
    "sm_80 float8_e5m2 interleaved",
    "sm_90 bfloat16 rotary_last",
    "sm_90 float8_e4m3fn halves",
    "sm_90 float16 interleaved",
    "sm_100 bfloat16 halves",
    "sm_100 float8_e4m3fn interleaved",
    "sm_100 float32 none",
    "sm_80 float8_e4m3fn latent",
    "sm_90 bfloat16 latent",
    "sm_100 float8_e4m3fn latent",
]
AMD = ["gfx942 bfloat16 halves", "gfx942 float8_e4m3fnuz halves", "gfx942 bfloat16 latent"]


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    return compile_cases("tests.spans.kv.compile_for_gpus", NVIDIA + AMD, tmp_path_factory.mktemp("triton"))


@pytest.mark.parametrize("case", NVIDIA)
def test_kernel_compiles_for_nvidia_with_wide_loads_and_stores(compiled, case):
    assert compiled[case]["binary_bytes"] > 0
    wanted = (case.split()[0], "ld.global.v4", "st.global.v4")
    assert [word for word in wanted if word not in compiled[case]["assembly"]] == []


@pytest.mark.parametrize("case", AMD)
def test_kernel_compiles_for_amd_with_no_load_or_store_of_a_single_number(compiled, case):
    assert compiled[case]["binary_bytes"] > 0
    assert set(re.findall(r"global_(?:load|store)_([a-wyz]+)", compiled[case]["assembly"])) == {"dword"}


def test_the_first_call_compiles_all_that_later_calls_need(compiled):
    assert {case: found["compilations"] for case, found in compiled.items()} == dict.fromkeys(compiled, 1)


@pytest.mark.parametrize("case", AMD)
def test_no_address_is_cut_to_32_bits_on_amd(compiled, case):
    assert "tt.pointer_range = 32" in compiled[case]["ir"], "the optimisation that cuts them was on"
    assert "trunci" not in compiled[case]["ir"]


def test_e4m3_is_converted_by_the_gpu_where_it_can_be(compiled):
    assert "e4m3x2" not in compiled["sm_80 float8_e4m3fn halves"]["assembly"]
    assert "cvt.rn.satfinite.e4m3x2" in compiled["sm_90 float8_e4m3fn halves"]["assembly"]
    assert "f8E4M3FNUZ" in compiled["gfx942 float8_e4m3fnuz halves"]["ir"]
