"""Where each vLLM release sizes each FlashInfer attention workspace."""

from typing import Any

from vllm_patches.core.notes import note
from vllm_patches.core.patch import NotNeeded, Target
from vllm_patches.patches.workspace_buffer import sizing
from vllm_patches.patches.workspace_buffer.size import SIZE, format_size

MAIN = "vllm.v1.attention.backends.flashinfer"
_MLA = "vllm.v1.attention.backends.mla"
_LAYERS = "vllm.model_executor.layers.attention"
_MODELS = "vllm.models"


def needs_a_size(original: Any) -> None:
    if not SIZE.read():
        raise NotNeeded(f"{SIZE.name} is unset, so overflows are explained and no buffer is resized")


def _buffer(label: str, module: str, attribute: str, versions: str = "", **change: Any) -> Target:
    """A target that names its buffer in the status once it is reached. By default it raises a constant."""
    is_main = change.get("wrap") is sizing.set_main_buffer

    def reached(original: Any) -> None:
        needs_a_size(original)
        if isinstance(original, dict) and sizing.VLLM_VARIABLE not in original:
            raise NotNeeded(f"this vLLM has no {sizing.VLLM_VARIABLE}")
        size = format_size(sizing.raise_constant(original) if isinstance(original, int) else SIZE.read())
        exact = is_main or isinstance(original, int)
        note("workspace_buffer", label, f"{label}: {size}{'' if exact else ' or more'}")

    change = change or {"replace": sizing.raise_constant}
    return Target(module, attribute, versions=versions, optional=bool(versions), check=reached, **change)


GETTER, _BUILDER = "_get_workspace_buffer", "MLACommonMetadataBuilder.__init__"
_DENSE, _SPARSE = f"{_MLA}.flashinfer_mla", f"{_MLA}.flashinfer_mla_sparse"
_DSV4 = "_FLASHINFER_DSV4_WORKSPACE_BUFFER_SIZE"
_DSV4_MODULE = f"{_MODELS}.deepseek_v4.nvidia.flashinfer_sparse"

# fmt: off
TARGETS = (
    _buffer("main attention", MAIN, f"FlashInferMetadataBuilder.{GETTER}", wrap=sizing.set_main_buffer),
    _buffer("V0 attention", "vllm.attention.backends.flashinfer", f"FlashInferState.{GETTER}", "<0.10.2",
            wrap=sizing.set_main_buffer),
    _buffer("readers of vLLM's variable (trtllm-gen, MLA prefill)", "vllm.envs", "environment_variables",
            ">=0.11.1", edit=sizing.raise_vllm_variable),
    _buffer("trtllm-gen", MAIN, sizing.OLD_CONSTANT, "==0.11.0"),
    _buffer("batch-invariant mode", MAIN, "FLASHINFER_WORKSPACE_BUFFER_SIZE_BATCH_INVARIANT", ">=0.11.1"),
    _buffer("MLA prefill", f"{_MLA}.common", sizing.OLD_CONSTANT, "<0.11.1"),
    _buffer("MLA cuDNN prefill", f"{_MLA}.common", _BUILDER, "<0.15", wrap=sizing.raise_cudnn_workspace),
    _buffer("MLA cuDNN prefill", f"{_LAYERS}.mla_attention", _BUILDER, ">=0.15,<0.21",
            wrap=sizing.raise_cudnn_workspace),
    _buffer("MLA decode", _DENSE, "FLASHINFER_MLA_WORKSPACE_BUFFER_SIZE", ">=0.10.2"),
    _buffer("MLA decode", _DENSE, "g_fi_workspace", ">=0.10.2,<0.25", replace=sizing.raise_tensor),
    _buffer("MLA decode with LSE", _DENSE, "FLASHINFER_MLA_LSE_WORKSPACE_BUFFER_SIZE", ">=0.25"),
    _buffer("sparse MLA", _SPARSE, "FLASHINFER_MLA_SPARSE_WORKSPACE_BUFFER_SIZE", ">=0.17,<0.25"),
    _buffer("sparse MLA", _SPARSE, "_required_workspace_bytes", ">=0.30", wrap=sizing.raise_result),
    _buffer("sparse MLA on SM90", f"{_SPARSE}_sm90", "_WORKSPACE_BYTES", ">=0.30"),
    _buffer("vision encoder", f"{_LAYERS}.mm_encoder_attention", "FLASHINFER_CUDNN_WORKSPACE_SIZE_BYTES",
            ">=0.17"),
    _buffer("DASH attention", "vllm.v1.attention.ops.dash_attention", "_workspace", ">=0.34",
            wrap=sizing.raise_cached_tensor),
    _buffer("DeepSeek V4", _DSV4_MODULE, _DSV4, ">=0.23,<0.36"),
    _buffer("DeepSeek V4", _DSV4_MODULE, "_flashinfer_dsv4_workspace_bytes", ">=0.36"),
    _buffer("DeepSeek V4.1", f"{_MODELS}.deepseek_v41.nvidia.flashinfer_sparse", _DSV4, ">=0.30,<0.34"),
    _buffer("Kimi K3 drafter", f"{_MODELS}.kimi_k3.nvidia.specialized_decode.drafter.attention",
            "CAKE_WORKSPACE_BYTES", ">=0.34"),
    _buffer("Nemotron SDSA", f"{_MODELS}.nemotron_shortcut.nvidia.sdsa.backend", "_CORE_WORKSPACE_BYTES",
            ">=0.35"),
    _buffer("Step5", f"{_MODELS}.step5.nvidia.flashinfer_sparse", "Step5FlashInferSparse.__init__", ">=0.33",
            wrap=sizing.raise_step5_workspace),
    _buffer("Zaya", f"{_MODELS}.zaya.nvidia.single_forward_attention", "_TRTLLM_WS_BYTES", ">=0.36"),
)
# fmt: on
