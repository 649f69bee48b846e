"""The advice that errors in a worker gain."""

import importlib
import re
from unittest import mock

import pytest

from tests.patches.isolation import patched, stock
from tests.patches.workspace_buffer.allocations import (
    MIB,
    SIZE,
    allocated_by,
    main_buffer,
    worker,
)

OVERFLOW = (
    "Buffer overflow when allocating memory for batch_prefill_tmp_v with size 536346624 and alignment 16, "
    "but only 413138944 bytes available in AlignedAllocator. Increase the workspace buffer size."
)


def fail_in_a_step(message, error="RuntimeError"):
    import torch

    instance = worker()
    instance.iteration_timer = mock.MagicMock(**{"time_step.return_value.__exit__.return_value": False})
    instance.model_runner._dummy_run.side_effect = getattr(torch.cuda, error, RuntimeError)(message)
    instance.execute_dummy_batch()


@pytest.mark.parametrize("variables", [{SIZE: "413138944"}, {"VLLM_PATCHES_WORKSPACE_BUFFER": "1"}])
def test_an_overflow_names_our_variable_and_a_size_that_fits(variables):
    assert stock(fail_in_a_step, OVERFLOW).error == f"RuntimeError: {OVERFLOW}"
    error = patched(fail_in_a_step, OVERFLOW, **variables).error
    assert error.startswith(f"RuntimeError: {OVERFLOW}")
    [advised] = re.findall(rf"{SIZE}=(\d+)", error)
    # The scales, one float for each row of 256, follow the values in the same buffer.
    assert (
        536346624 + 536346624 // 256
        <= patched(allocated_by, main_buffer, **{SIZE: advised}).value
        < 1024 * MIB
    )


def test_the_overflow_message_above_is_flashinfers():
    [package] = importlib.util.find_spec("flashinfer").submodule_search_locations
    with open(f"{package}/data/include/flashinfer/allocator.h") as header:
        source = header.read()
    for words in re.split(r"batch_prefill_tmp_v|\d+", OVERFLOW):
        assert f'"{words}"' in source


def test_other_errors_pass_unchanged():
    assert (
        patched(fail_in_a_step, "no kernel image", **{SIZE: "1GiB"}).error == "RuntimeError: no kernel image"
    )


def test_running_out_of_memory_names_our_variable():
    error = patched(fail_in_a_step, "CUDA out of memory.", "OutOfMemoryError", **{SIZE: "4GiB"}).error
    assert error.startswith("OutOfMemoryError: CUDA out of memory.")
    assert f"{SIZE} gives each FlashInfer workspace 4GiB" in error


def test_a_gemm_overflow_gets_no_advice_since_no_size_of_ours_reaches_it():
    message = OVERFLOW.replace("batch_prefill_tmp_v", "sm100_groupwise_gemm_float_workspace")
    assert patched(fail_in_a_step, message, **{SIZE: "1GiB"}).error == f"RuntimeError: {message}"
