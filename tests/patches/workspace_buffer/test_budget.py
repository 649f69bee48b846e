"""The room that the KV cache leaves for the workspaces."""

from types import SimpleNamespace
from unittest import mock

import pytest

from tests.patches.isolation import only_on, patched, stock
from tests.patches.workspace_buffer.allocations import MIB, SIZE, backend, main_then_trtllm, worker


def kv_cache_budget(uses_flashinfer, kv_cache_memory_bytes=None, extensible=False):
    """A GPU of 24 GiB, of which 23 are requested and the model takes 17."""
    from vllm.v1.worker import gpu_worker

    instance = worker(
        backend("flashinfer").FlashInferImpl if uses_flashinfer else object, kv_cache_memory_bytes
    )
    if extensible:
        instance.cache_config.enable_extensible_kv_cache = True
    instance.requested_memory = 23 * 1024 * MIB
    instance.init_snapshot = SimpleNamespace(free_memory=24 * 1024 * MIB, total_memory=24 * 1024 * MIB)
    instance.model_runner.model_memory_usage = 0
    instance._scoped_allocator_max_split = mock.MagicMock()
    instance._reserve_dbo_workspaces = mock.MagicMock()
    profiling = mock.MagicMock()
    measured = profiling().__enter__()
    measured.non_kv_cache_memory, measured.after_profile.free_memory = 17 * 1024 * MIB, 7 * 1024 * MIB
    measured.transient_peak_headroom = 0
    with (
        mock.patch.dict(
            vars(gpu_worker), memory_profiling=profiling, maybe_rocm_profiling_fallback=lambda _: None
        ),
        mock.patch("torch.cuda.reset_peak_memory_stats"),
    ):
        return instance.determine_available_memory()


def test_the_kv_cache_leaves_room_for_what_is_allocated_after_profiling():
    growth = sum(patched(main_then_trtllm, **{SIZE: "2GiB"}).value) - sum(stock(main_then_trtllm).value)
    assert stock(kv_cache_budget, True, **{SIZE: "2GiB"}).value == 6144 * MIB
    assert patched(kv_cache_budget, True, **{SIZE: "2GiB"}).value == 6144 * MIB - growth


def test_the_start_says_when_the_workspace_will_not_fit():
    assert f"ValueError: {SIZE}=8GiB will not fit" in patched(kv_cache_budget, True, **{SIZE: "8GiB"}).error


def test_no_room_is_kept_for_another_backend_or_from_a_cache_that_the_user_sized():
    assert patched(kv_cache_budget, False, **{SIZE: "2GiB"}).value == 6144 * MIB
    assert patched(kv_cache_budget, True, 1024 * MIB, **{SIZE: "2GiB"}).value == 1024 * MIB


@only_on(">=0.34")
@pytest.mark.parametrize("size", ["2GiB", "4GiB"])
def test_an_extensible_cache_loses_nothing_since_vllm_measures_it_after_warm_up(size):
    assert patched(kv_cache_budget, True, None, True, **{SIZE: size}).value == 6144 * MIB
