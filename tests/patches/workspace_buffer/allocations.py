"""Scenarios in which vLLM's own code allocates each workspace, and a worker to hold them."""

import importlib
import os
import re
from types import SimpleNamespace
from unittest import mock

from tests.patches.isolation import release_is

MIB = 2**20
SIZE = "VLLM_AR_FLASHINFER_WORKSPACE_BUFFER_SIZE"
VLLM_SIZE = "VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE"
DEFAULT = 394 * MIB if release_is(">=0.11.1") else 256 * MIB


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


def zaya_buffer():
    module = importlib.import_module("vllm.models.zaya.nvidia.single_forward_attention")
    with mock.patch("flashinfer.utils.get_device_sm_count", return_value=132):
        return module._ensure_trtllm_buffers("cuda", 16, 8)[0]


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


def main_then_trtllm():
    return allocated_by(main_buffer), allocated_by(trtllm_buffer)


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
