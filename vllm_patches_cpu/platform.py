"""vLLM's CPU platform, less the compiled kernels that the official wheel does not have."""

import functools
from typing import Any

import torch
import wrapt
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import Platform

from vllm_patches.core.install import install
from vllm_patches.core.patch import Target

_POOL_BYTES = 2 << 30
# Layers look these up when they are built. With custom ops off, they never call them.
_LOOKED_UP = ("gelu_new", "gelu_fast", "gelu_quick", "silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul")
_library = torch.library.Library("_C", "FRAGMENT")


class TorchCpuPlatform(CpuPlatform):
    # Ray's executor places workers by a device resource. Declare some, as in `ray start --num-gpus 2`.
    ray_device_key = "GPU"

    @classmethod
    def import_kernels(cls) -> None:
        if hasattr(torch.ops._C, "init_cpu_memory_env"):
            return
        _library.define("init_cpu_memory_env(int[] nodes) -> ()")
        _library.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")
        for name in _LOOKED_UP:
            _library.define(f"{name}(Tensor! out, Tensor input) -> ()")

    @classmethod
    def get_attn_backend_cls(cls, selected_backend: Any, attn_selector_config: Any, **kwargs: Any) -> str:
        if attn_selector_config.use_mla:
            raise ValueError("the CPU platform has no MLA kernel; set VLLM_MLA_DISABLE=1")
        # The one call that a worker makes before its first step in every release.
        _change_kernels()
        return f"{__package__}.attention.TorchAttentionBackend"

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        _change_defaults()

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        parallel = vllm_config.parallel_config
        in_process = parallel.distributed_executor_backend == "uni"
        asynchronous = vllm_config.scheduler_config.async_scheduling
        super().check_and_update_config(vllm_config)
        vllm_config.scheduler_config.async_scheduling = asynchronous
        # A worker process of its own serves thread binding, which is off, and costs an import of vLLM.
        if in_process:
            parallel.distributed_executor_backend = "uni"
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False
        if vllm_config.cache_config.kv_cache_memory_bytes is None:
            vllm_config.cache_config.kv_cache_memory_bytes = _POOL_BYTES

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: Any) -> None:
        """A GPU's block size, to go with a GPU's cache layout."""
        Platform.update_block_size_for_backend.__func__(cls, vllm_config)


def _change(target: Target) -> None:
    install("cpu_platform", target, *wrapt.resolve_path(target.module, target.attribute), fresh=False)


@functools.cache
def _change_defaults() -> None:
    def synchronous_unless_asked(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        """vLLM's CPU platform always turns asynchronous scheduling off. Here it is only off by default."""
        self.async_scheduling = bool(self.async_scheduling)
        return original(self, *args, **kwargs)

    _change(Target("vllm.engine.arg_utils", "EngineArgs.create_model_config", wrap=synchronous_unless_asked))


@functools.cache
def _change_kernels() -> None:
    from vllm_patches_cpu.kernels import TARGETS

    for target in TARGETS:
        _change(target)
