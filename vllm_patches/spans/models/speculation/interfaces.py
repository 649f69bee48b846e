"""What this feature relies on of vLLM's objects, beyond what the span cache itself does."""

from collections.abc import Callable
from typing import Any, Protocol

import torch

from vllm_patches.spans.interfaces import describes


@describes("vllm.v1.worker.gpu.spec_decode.speculator:DraftModelSpeculator")
class Speculator(Protocol):
    speculative_config: Any
    num_speculative_steps: int
    draft_attn_layer_names: set[str]
    block_tables: Any
    idx_mapping: "torch.Tensor"
    propose: Callable[..., Any]


@describes("vllm.v1.worker.gpu.model_runner:GPUModelRunner")
class DraftingRunner(Protocol):
    speculator: Any

    def get_draft_model(self) -> object: ...
