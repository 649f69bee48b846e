"""Each size here is that of a tensor which vLLM's own code allocated."""

import importlib
import os
import re
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

import vllm_patches
from tests.patches.isolation import only_on, patched, release_is, stock

MIB = 2**20
SIZE = "VLLM_AR_FLASHINFER_WORKSPACE_BUFFER_SIZE"
VLLM_SIZE = "VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE"
DEFAULT = 394 * MIB if release_is(">=0.11.1") else 256 * MIB
OVERFLOW = (
    "Buffer overflow when allocating memory for batch_prefill_tmp_v with size 536346624 and alignment 16, "
    "but only 413138944 bytes available in AlignedAllocator. Increase the workspace buffer size."
)


def backend(name):
    return importlib.import_module(f"vllm.v1.attention.backends.{name}")


def allocated_by(allocate):
    from tests.patches.real_vllm import Redirect

    with Redirect("cuda", "meta"):
        return allocate().nbytes


def main_builder(**attributes):
    from tests.patches.real_vllm import bare

    shape = {"max_num_batched_tokens": 16, "num_qo_heads": 32, "head_dim": 256}
    cls = backend("flashinfer").FlashInferMetadataBuilder
    return bare(cls, **{"_workspace_buffer": None, "device": "cuda", **shape, **attributes})


def main_buffer(tokens=16):
    return main_builder(max_num_batched_tokens=tokens)._get_workspace_buffer()


def batch_invariant_buffer():
    os.environ["VLLM_BATCH_INVARIANT"] = "1"
    with mock.patch.dict(vars(backend("flashinfer")), vllm_is_batch_invariant=lambda: True):
        return main_buffer()


def trtllm_buffer():
    name = "_get_trtllm_workspace_buffer" if release_is(">=0.25") else "_get_trtllm_gen_workspace_buffer"
    return getattr(backend("flashinfer"), name)()


def old_mla_builder(module, use):
    """The real constructor, up to the workspace of the prefill kernel that `use` selects."""
    from tests.patches.real_vllm import make_config

    common = importlib.import_module(module)
    config = make_config()
    dimensions = ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    for name in dimensions:
        setattr(config.model_config.hf_text_config, name, 16)
    choices = {
        name: lambda name=name: name == use for name in vars(common) if re.match(r"use_\w+_prefill", name)
    }
    layers = {"get_per_layer_parameters": mock.Mock(), "infer_global_hyperparameters": mock.Mock()}
    with mock.patch.dict(vars(common), choices | layers):
        return common.MLACommonMetadataBuilder(SimpleNamespace(block_size=16), [], config, "cuda")


MLA_COMMON = (
    "vllm.model_executor.layers.attention.mla_attention"
    if release_is(">=0.15")
    else "vllm.v1.attention.backends.mla.common"
)


def mla_prefill_buffer():
    if release_is("<0.21"):
        return old_mla_builder(MLA_COMMON, "use_flashinfer_prefill")._workspace_buffer
    import torch
    from vllm.v1.worker.workspace import current_workspace_manager, init_workspace_manager

    from tests.patches.real_vllm import make_config

    init_workspace_manager(torch.device("meta"))
    prefill = backend("mla.prefill.flashinfer").FlashInferPrefillBackend(
        8, 1.0, 16, 16, 16, 16, make_config()
    )
    return current_workspace_manager().get_simultaneous(prefill._workspace_spec)[0]


def mla_cudnn_buffer():
    return old_mla_builder(MLA_COMMON, "use_cudnn_prefill").cudnn_workspace


def mla_decode_buffer(lse=False):
    module = backend("mla.flashinfer_mla")
    return module._get_workspace_buffer(lse) if release_is(">=0.25") else module.g_fi_workspace


def mla_decode_lse_buffer():
    return mla_decode_buffer(lse=True)


def sparse_mla_buffer():
    return backend("mla.flashinfer_mla_sparse")._get_workspace_buffer("cuda")


def sparse_mla_dcp_buffer():
    module = backend("mla.flashinfer_mla_sparse")
    return module._get_workspace_buffer("cuda", module._required_workspace_bytes(8, 16, 4096))


def vision_encoder_buffer():
    from vllm.model_executor.layers.attention import mm_encoder_attention

    return mm_encoder_attention._get_flashinfer_workspace_buffer()


def dash_buffer():
    return importlib.import_module("vllm.v1.attention.ops.dash_attention")._workspace("cuda")


def deepseek_v4_buffer():
    module = importlib.import_module("vllm.models.deepseek_v4.nvidia.flashinfer_sparse")
    return module.get_flashinfer_dsv4_workspace("cuda")


def kimi_drafter_buffer():
    module = importlib.import_module("vllm.models.kimi_k3.nvidia.specialized_decode.drafter.attention")
    return module._cake_workspace("cuda")


def step5_buffer():
    """The one that FlashInfer's real wrapper ends up with."""
    import torch

    module = importlib.import_module("vllm.models.step5.nvidia.flashinfer_sparse")
    names = ("device", "current_stream", "get_device_capability", "get_device_properties", "Event")
    gpu = {name: mock.MagicMock() for name in names}
    empty = torch.empty
    with (
        mock.patch.multiple(torch.cuda, **gpu),
        mock.patch("torch.empty", lambda *args, pin_memory=False, **kwargs: empty(*args, **kwargs)),
    ):
        return module.Step5FlashInferSparse("cuda")._attention._float_workspace_buffer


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


def main_then_trtllm():
    return allocated_by(main_buffer), allocated_by(trtllm_buffer)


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


def worker(layer_class=object, kv_cache_memory_bytes=None):
    """vLLM's real worker, around a stand-in for the GPU and the model."""
    from vllm.v1.worker.gpu_worker import Worker

    from tests.patches.real_vllm import bare, make_config

    config = make_config()
    config.cache_config.kv_cache_memory_bytes = kv_cache_memory_bytes
    layer = SimpleNamespace(impl=object.__new__(layer_class))
    config.compilation_config.static_forward_context["layer"] = layer
    parts = {name: getattr(config, name) for name in ("cache_config", "model_config", "parallel_config")}
    return bare(Worker, vllm_config=config, model_runner=mock.MagicMock(), **parts)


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


def kv_cache_budget(uses_flashinfer, kv_cache_memory_bytes=None):
    """A GPU of 24 GiB, of which 23 are requested and the model takes 17."""
    from vllm.v1.worker import gpu_worker

    instance = worker(
        backend("flashinfer").FlashInferImpl if uses_flashinfer else object, kv_cache_memory_bytes
    )
    instance.requested_memory = 23 * 1024 * MIB
    instance.init_snapshot = SimpleNamespace(free_memory=24 * 1024 * MIB, total_memory=24 * 1024 * MIB)
    instance.model_runner.model_memory_usage = 0
    instance._scoped_allocator_max_split = mock.MagicMock()
    profiling = mock.MagicMock()
    measured = profiling().__enter__()
    measured.non_kv_cache_memory, measured.after_profile.free_memory = 17 * 1024 * MIB, 7 * 1024 * MIB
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
