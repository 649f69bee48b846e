"""Makes vLLM find a machine of H100s, so that it chooses its own CUDA platform. Nothing can be computed.

Only the driver is replaced: NVML, torch's questions about devices, and vLLM's compiled extensions, which
cannot be loaded without the driver's library.
"""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch
import wrapt

NUM_DEVICES = 8
NAME, CAPABILITY, MEMORY = "NVIDIA H100 80GB HBM3", (9, 0), 80 << 30
# Operators of the extensions that vLLM's modules call or name as they are imported.
_OPERATORS = (
    "cutlass_scaled_mm_supports_fp8",
    "cutlass_scaled_mm_supports_block_fp8",
    "dynamic_per_token_scaled_fp8_quant",
    "dynamic_scaled_fp8_quant",
    "fused_add_rms_norm",
    "fused_add_rms_norm_static_fp8_quant",
    "rms_norm",
    "rms_norm_dynamic_per_token_quant",
    "rms_norm_per_block_quant",
    "rms_norm_static_fp8_quant",
    "rotary_embedding",
    "silu_and_mul",
    "static_scaled_fp8_quant",
)


def install():
    """Call it before vLLM is imported. It lasts as long as the process."""
    package = Path(importlib.util.find_spec("vllm").origin).parent
    for library in (*package.glob("_*C*.so"), *package.glob("vllm_flash_attn/*.so")):
        name = ".".join((*library.relative_to(package.parent).parent.parts, library.name.partition(".")[0]))
        sys.modules[name] = ModuleType(name)
    for name in _OPERATORS:
        setattr(torch.ops._C, name, mock.Mock(return_value=True))

    # Some releases choose their platform in the middle of `import vllm`.
    wrapt.register_post_import_hook(_replace_nvml, "vllm.third_party.pynvml")
    properties = SimpleNamespace(
        name=NAME, major=CAPABILITY[0], minor=CAPABILITY[1], total_memory=MEMORY, multi_processor_count=132
    )
    _answer(
        torch.cuda,
        _device_count_nvml=NUM_DEVICES,
        get_device_capability=CAPABILITY,
        get_device_properties=properties,
    )


def _replace_nvml(nvml):
    _answer(
        nvml,
        nvmlInit=None,
        nvmlShutdown=None,
        nvmlDeviceGetCount=NUM_DEVICES,
        nvmlDeviceGetHandleByIndex=object(),
        nvmlDeviceGetName=NAME,
        nvmlDeviceGetCudaComputeCapability=CAPABILITY,
        nvmlDeviceGetMemoryInfo=SimpleNamespace(total=MEMORY),
        nvmlDeviceGetP2PStatus=nvml.NVML_P2P_STATUS_OK,
    )


def _answer(module, **answers):
    for name, answer in answers.items():
        mock.patch.object(module, name, lambda *_, answer=answer, **__: answer).start()
