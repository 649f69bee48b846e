"""Each size here is that of a tensor which vLLM's own code allocated."""

import os
import sys

import pytest

import vllm_patches
from tests.patches.isolation import only_on, patched, stock
from tests.patches.workspace_buffer.allocations import (
    DEFAULT,
    MIB,
    SIZE,
    VLLM_SIZE,
    allocated_by,
    batch_invariant_buffer,
    dash_buffer,
    deepseek_v4_buffer,
    kimi_drafter_buffer,
    main_buffer,
    main_then_trtllm,
    mla_cudnn_buffer,
    mla_decode_buffer,
    mla_decode_lse_buffer,
    mla_prefill_buffer,
    sparse_mla_buffer,
    sparse_mla_dcp_buffer,
    step5_buffer,
    trtllm_buffer,
    vision_encoder_buffer,
    zaya_buffer,
)


def on(versions, allocate):
    return pytest.param(allocate, marks=only_on(versions))


OTHER_BUFFERS = [
    on(">=0.11", trtllm_buffer),
    on(">=0.11.1", batch_invariant_buffer),
    on(">=0.10", mla_prefill_buffer),
    on("<0.21", mla_cudnn_buffer),
    on(">=0.10.2", mla_decode_buffer),
    on(">=0.25", mla_decode_lse_buffer),
    on(">=0.17", sparse_mla_buffer),
    on(">=0.30", sparse_mla_dcp_buffer),
    on(">=0.17", vision_encoder_buffer),
    on(">=0.34", dash_buffer),
    on(">=0.23", deepseek_v4_buffer),
    on(">=0.34", kimi_drafter_buffer),
    on(">=0.33", step5_buffer),
    on(">=0.36", zaya_buffer),
]


@pytest.mark.parametrize(
    ("text", "size"), [("1.5G", 1536 * MIB), ("64MiB", 64 * MIB), ("536346624", 536346624)]
)
def test_the_main_buffer_has_the_size_that_was_set(text, size):
    assert stock(allocated_by, main_buffer, **{SIZE: text}).value == DEFAULT
    assert patched(allocated_by, main_buffer, **{SIZE: text}).value == size


@pytest.mark.parametrize("allocate", OTHER_BUFFERS)
def test_other_buffers_are_raised_and_never_lowered(allocate):
    own_size = stock(allocated_by, allocate).value
    assert own_size < 8192 * MIB
    assert patched(allocated_by, allocate, **{SIZE: "8GiB"}).value == 8192 * MIB
    assert patched(allocated_by, allocate, **{SIZE: "1MiB"}).value == own_size


@only_on(">=0.11.1")
def test_vllms_own_variable_misses_buffers():
    assert stock(allocated_by, mla_decode_buffer, **{VLLM_SIZE: str(1024 * MIB)}).value == 128 * MIB


@only_on(">=0.11.1")
def test_a_larger_size_in_vllms_variable_holds_for_all_but_the_main_buffer():
    variables = {SIZE: "64MiB", VLLM_SIZE: str(1024 * MIB)}
    assert patched(main_then_trtllm, **variables).value == (64 * MIB, 1024 * MIB)


def wide_main_buffer():
    return main_buffer(tokens=8192)


@only_on(">=0.26")
def test_the_main_buffer_does_not_undercut_vllms_estimate():
    estimate = stock(allocated_by, wide_main_buffer).value
    assert estimate > DEFAULT
    assert patched(allocated_by, wide_main_buffer, **{SIZE: "64MiB"}).value == estimate


def sizes_around_a_revert():
    import vllm.envs

    getattr(vllm.envs, "enable_envs_cache", lambda: None)()
    before = allocated_by(main_buffer)
    vllm_patches.revert_all()
    return before, *main_then_trtllm()


def test_reverting_restores_the_sizes_even_once_vllm_has_cached_its_variables():
    assert patched(sizes_around_a_revert, **{SIZE: "1GiB"}).value == (1024 * MIB, DEFAULT, DEFAULT)


def test_the_status_names_the_buffers_that_were_reached():
    without_mla = patched(allocated_by, main_buffer, **{SIZE: "1GiB"}).status["workspace_buffer"]
    with_mla = patched(allocated_by, mla_decode_buffer, **{SIZE: "1GiB"}).status["workspace_buffer"]
    assert without_mla.state == "applied"
    assert "main attention: 1GiB" in without_mla.reason
    assert "MLA decode" not in without_mla.reason
    assert "MLA decode: 1GiB" in with_mla.reason


def arm_without_flashinfer():
    sys.modules["flashinfer"] = None
    os.environ[SIZE] = "1GiB"
    vllm_patches.apply_all()
    vllm_patches.apply_all()
    return allocated_by(main_buffer)


def test_without_flashinfer_it_is_unsupported_with_one_warning():
    outcome = patched(arm_without_flashinfer)
    assert outcome.value == DEFAULT
    assert outcome.status["workspace_buffer"].state == "unsupported"
    assert ["flashinfer is not installed" in line for line in outcome.warnings] == [True]
