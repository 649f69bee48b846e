"""Sizes, advice and the budget as pure functions, without vLLM."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_patches.core.settings import SettingError
from vllm_patches.patches.workspace_buffer.budget import late_growth
from vllm_patches.patches.workspace_buffer.errors import size_that_fits
from vllm_patches.patches.workspace_buffer.size import (
    GIB,
    LARGEST,
    MIB,
    SIZE,
    SMALLEST,
    format_size,
    parse_size,
)

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("0", 0),
        ("0MiB", 0),
        ("", 0),
        ("536_346_624", 536346624),
        ("512MiB", 512 * MIB),
        (' "512 mib"\r', 512 * MIB),
        ("512Mi", 512 * MIB),
        ("1.5G", 3 * GIB // 2),
        ("500MB", 500_000_000),
    ],
)
def test_sizes_are_read_as_people_write_them(monkeypatch, text, size):
    monkeypatch.setenv(SIZE.name, text)
    assert SIZE.read() == size


@pytest.mark.parametrize(
    "text", ["-1", "-1G", "512", "65GiB", "9" * 400, "1e9", "nan", "lots", "1,5G", "70000.5", "G"]
)
def test_a_negative_absurd_or_unreadable_size_names_the_variable(monkeypatch, text):
    monkeypatch.setenv(SIZE.name, text)
    with pytest.raises(SettingError, match=f"{SIZE.name}=.*expected"):
        SIZE.read()


@seeded
@given(st.integers(SMALLEST, LARGEST) | st.integers(1, 2**16).map(lambda count: count * MIB))
def test_a_size_that_we_print_can_be_pasted_back(size):
    assert parse_size(format_size(size)) == size


@seeded
@given(st.integers(1, 2**22), st.sampled_from([64, 128, 256, 576]), st.integers(MIB, 4 * GIB))
def test_the_advised_size_holds_values_and_scales_whichever_overflowed(rows, head_size, capacity):
    values, scales = rows * head_size * 4, rows * 4
    name, size, left = ("v", values, capacity) if values > capacity else ("s", scales, scales - 1)
    message = f"memory for batch_decode_tmp_{name} with size {size} and alignment 16, but only {left} bytes "
    held = capacity if name == "v" else values + left
    assert size_that_fits(f"{message}available in AlignedAllocator", held) >= values + scales


def test_the_older_wording_is_understood_and_the_integer_workspace_gets_no_advice():
    message = "Failed to allocate memory for {} with size 536346624 and alignment 16 in AlignedAllocator"
    assert size_that_fits(message.format("batch_prefill_tmp_v"), 256 * MIB) == 576 * MIB
    assert size_that_fits(message.format("mla_partial_indptr"), 256 * MIB) is None


@pytest.mark.parametrize(
    ("name", "advised"),
    [
        ("fmha_cutlass_sm100_workspace", True),
        ("trtllm_gen_softmax_workspace", True),
        ("holistic_partial_o", True),
        ("sm90_group_gemm_float_workspace", False),
        ("sm100_groupwise_gemm_small_batch_size_float_workspace", False),
    ],
)
def test_only_attentions_workspaces_get_advice(name, advised):
    message = f"Failed to allocate memory for {name} with size 536346624 and alignment 16 in AlignedAllocator"
    assert (size_that_fits(message, 256 * MIB) is not None) == advised


@pytest.mark.parametrize(
    ("backend", "late", "growth"),
    [
        ("flashinfer", False, 2 * 630),
        ("flash_attn", True, 0),
        ("mla.flashmla", False, 0),
        ("mla.flashmla", True, 630),
        ("mla.flashinfer_mla", True, 630 + 896),
    ],
)
def test_the_budget_counts_the_buffers_of_the_backends_in_use(backend, late, growth):
    backends = [f"vllm.v1.attention.backends.{backend}"]
    assert late_growth(GIB, 394 * MIB, backends, mla_prefill_is_late=late) == growth * MIB
    assert late_growth(64 * MIB, 394 * MIB, backends, mla_prefill_is_late=late) == 0
