"""A worker's start on real engines, with what only a GPU's worker would bring to it."""

import warnings
from types import SimpleNamespace

import pytest

from tests.spans.helpers import Case, counter, doc, engine, text
from vllm_patches.spans.planning.block_sizes import BlockSizes

CASE = Case.of(text(0, 9), doc(1, 60), text(2, 5))


@pytest.mark.usefixtures("real_vllm")
@pytest.mark.parametrize(("name", "heads"), [("llama", 2), ("gpt-neox", 4)])
def test_rocm_attns_cache_is_refused_with_the_backend_to_use(tiny, log, monkeypatch, name, heads):
    """With two KV heads, that cache has the very shape of one that can be spliced."""
    from vllm.v1.attention.backends.rocm_attn import RocmAttentionBackend

    from tests.spans.reference import Reference
    from vllm_patches_cpu.attention import TorchAttention, TorchAttentionBackend

    def as_own(cache):
        shapes.add(tuple(cache.shape[1:]))
        return cache.view(len(cache), heads, 16, -1)

    shapes, update, forward = set(), TorchAttention.do_kv_cache_update, TorchAttention._gather
    monkeypatch.setattr(TorchAttentionBackend, "customize_spec", RocmAttentionBackend.customize_spec)
    monkeypatch.setattr(
        TorchAttention,
        "do_kv_cache_update",
        lambda self, layer, key, value, cache, slots: update(self, layer, key, value, as_own(cache), slots),
    )
    monkeypatch.setattr(
        TorchAttention,
        "_gather",
        lambda self, layer, cache, *rest: forward(self, layer, as_own(cache), *rest),
    )
    with engine(tiny(name), env={"VLLM_KV_CACHE_LAYOUT": "LBHNC"}) as llm:
        assert Reference(tiny(name), anchor=[1]).error(CASE.run(llm, 0), [], 0) < 1e-3
        assert counter(llm, "fallbacks", reason="self_check") == 1
        assert shapes == {(2, 16, heads * llm.llm_engine.model_config.get_head_size())}
    (warning,) = (line for line in log if line.startswith("WARNING"))
    assert "pass --attention-backend TRITON_ATTN" in warning


@pytest.fixture(scope="module")
def llm(tiny):
    with engine(tiny("llama")) as llm:
        yield llm


@pytest.fixture
def runner(llm):
    """Without the guard that the last start put on it, which would refuse a new start's pass."""
    (runner,) = llm.collective_rpc(lambda worker: worker.model_runner)
    vars(runner).pop("prepare_inputs", None)
    return runner


def prepare_again(llm):
    from vllm_patches.spans.hooks.worker.start import prepare

    (report,) = llm.collective_rpc(prepare, args=(BlockSizes((16,)),))
    return report


def test_an_attribute_that_vllm_has_dropped_is_named(llm, runner, monkeypatch):
    monkeypatch.delattr(runner, "attn_groups")
    assert prepare_again(llm).failure == f"this vLLM has no {type(runner).__name__}.attn_groups"


@pytest.mark.parametrize("mode", ["warn", "error"])
def test_the_self_check_trips_neither_of_vllms_monitors_and_leaves_both_armed(llm, runner, monkeypatch, mode):
    import torch
    import triton
    from vllm.utils import gpu_sync_debug, jit_monitor

    from vllm_patches.spans.kv import triton_splice

    # Armed by vLLM's own code, as on a GPU. Only torch's switch is missing from a CPU.
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", None)
    monkeypatch.setattr(triton.knobs.autotuning, "print", True)
    monkeypatch.setattr(jit_monitor, "HAS_TRITON", True)
    monkeypatch.setattr(jit_monitor, "_mode", mode)
    jit_monitor._setup_triton_jit_hook()
    monkeypatch.setattr(gpu_sync_debug, "_SYNC_CHECK_MODE", mode)
    monkeypatch.setattr(gpu_sync_debug, "_sync_check_enabled", True)
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: None)
    complaints, printing = [], []
    monkeypatch.setattr(
        jit_monitor, "logger", SimpleNamespace(warning_once=lambda *a: complaints.append("jit"))
    )
    monkeypatch.setattr(warnings, "showwarning", lambda message, *rest: complaints.append(str(message)))

    def compile_a_kernel():
        printing.append(triton.knobs.autotuning.print)
        triton.knobs.runtime.jit_post_compile_hook(fn=SimpleNamespace(name="a kernel"))

    @gpu_sync_debug.with_gpu_sync_check
    def wait_for_the_gpu():
        warnings.warn("called a synchronizing CUDA operation", stacklevel=1)

    def noisy(function):
        return lambda *args, **kwargs: (compile_a_kernel(), wait_for_the_gpu(), function(*args, **kwargs))[-1]

    runner.prepare_inputs = noisy(runner.prepare_inputs)
    monkeypatch.setattr(triton_splice.Launch, "__call__", noisy(triton_splice.Launch.__call__))
    monkeypatch.setattr("vllm_patches.spans.worker.self_check.KERNEL_DEVICES", ("cpu", "cuda"))
    report = prepare_again(llm)
    assert (report.failure, report.kernel_failure, report.method) == ("", "", "Triton")
    assert (complaints, printing) == ([], [False, False])

    for offence in (compile_a_kernel, wait_for_the_gpu):
        try:
            offence()
        except RuntimeError as error:
            complaints.append(str(error))
    assert (len(complaints), printing[-1]) == (2, True)


@pytest.mark.parametrize(
    ("differences", "limited"),
    [
        ({"has_sinks": True}, True),
        ({"page_size": 128}, True),
        ({"forced": True}, True),
        ({}, False),
        ({"has_sinks": True, "forced": False}, False),
        ({"has_sinks": True, "has_trtllm": False}, False),
        ({"has_sinks": True, "query": "float8_e4m3fn"}, False),
        ({"has_sinks": True, "cache_dtype": "auto"}, False),
        ({"has_sinks": True, "backend": "FLASH_ATTN"}, False),
    ],
    ids=str,
)
def test_rows_are_limited_only_where_trtllm_prefill_dequantises(
    llm, runner, monkeypatch, differences, limited
):
    import torch
    import vllm

    from vllm_patches.spans.worker.context_limit import max_context_tokens

    usual = {"backend": "FLASHINFER", "has_trtllm": True, "forced": None, "query": "bfloat16"}
    usual |= {"cache_dtype": "fp8", "page_size": 16, "has_sinks": False}
    builder = SimpleNamespace(**usual | differences, num_qo_heads=32, num_kv_heads=8, head_dim=128)
    builder.q_data_type_prefill = getattr(torch, builder.query)
    builder.attention_config = SimpleNamespace(use_trtllm_attention=builder.forced)
    backend = SimpleNamespace(get_name=lambda: builder.backend)
    flashinfer = SimpleNamespace(backend=backend, get_metadata_builder=lambda: builder, layer_names=[])
    flashinfer.kv_cache_spec = None
    monkeypatch.setattr("vllm.utils.flashinfer.supports_trtllm_attention", lambda **_: builder.has_trtllm)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1 << 30, 80 << 30))

    def no_wrapper_is_lost(runner):
        """The stand-in joins the runner's groups here, once the pass is over."""
        monkeypatch.setattr(runner, "attn_groups", [*runner.attn_groups, [flashinfer]])
        return ""

    monkeypatch.setattr("vllm_patches.spans.hooks.worker.start.lost_wrapper", no_wrapper_is_lost)
    expected = max_context_tokens(1 << 30, 4096, builder.page_size, runner.max_num_reqs)
    expected = 0 if vllm.__version__.startswith("0.30.") else expected
    report = prepare_again(llm)
    assert (report.failure, report.max_context_tokens) == ("", expected if limited else None)
