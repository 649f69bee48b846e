"""What vLLM's KV offloading needs to run without a GPU. Its tiers and their logic are the real ones."""

import ctypes
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest import mock

import torch
import wrapt

from vllm_patches_cpu.changes import replace, wrap

_SPEC, _RUNTIMES = "vllm.v1.kv_offload.cpu.spec", "vllm.v1.kv_offload.cpu.platforms"


def copy_blocks(sources: Any, targets: Any, sizes: Any, **_: object) -> None:
    """The first two arrays hold addresses. Unlike a GPU's, this copy has ended when the call returns."""
    for source, target, size in zip(sources.tolist(), targets.tolist(), sizes.tolist(), strict=True):
        ctypes.memmove(target, source, size)


def _get_worker(original: Callable[..., Any], self: Any, kv_caches: object) -> Any:
    """The original refuses every platform but a GPU's."""
    # vLLM's CPU worker has put a placeholder here, which cannot be asked whether its work is done.
    event: Any = torch.Event
    if not hasattr(event, "query"):
        event.query = lambda self: True
        event.elapsed_time = lambda self, end: 0.0
    with (
        # Before vLLM 0.32, a worker takes its part of the RAM tier by the number of its GPU.
        mock.patch("torch.accelerator.current_device_index", torch.distributed.get_rank),
        # Before 0.34, it asserts that the KV cache is on a GPU or an XPU.
        mock.patch.object(torch.Tensor, "is_xpu", True),
    ):
        self._worker = self._worker or self.create_worker(kv_caches)
    return original(self, kv_caches)


def _register_runtime(factory: Any) -> None:
    from vllm.platforms import PlatformEnum

    factory.DeviceRuntimeFactory.register(PlatformEnum.CPU, f"{__package__}.copy_runtime", "MemoryRuntime")


def install_runtime() -> None:
    """From vLLM 0.36 on. The scheduler's process asks for it too, and may have no worker."""
    wrapt.register_post_import_hook(_register_runtime, f"{_RUNTIMES}.factory")


def install_copies() -> None:
    """Before vLLM 0.36, in a worker."""
    if find_spec(_RUNTIMES) or not hasattr(import_module(_SPEC).CPUOffloadingSpec, "create_worker"):
        return
    if hasattr(import_module("vllm._custom_ops"), "swap_blocks_batch"):
        replace("vllm._custom_ops:swap_blocks_batch", lambda original: copy_blocks)
        wrap(f"{_SPEC}:CPUOffloadingSpec.get_worker", _get_worker)
