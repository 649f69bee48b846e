"""vLLM's CPU platform, less the compiled kernels that the official wheel does not have."""

import copy
import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import Platform
from vllm.utils import cpu_resource_utils

from vllm_patches_cpu import offloading
from vllm_patches_cpu.changes import wrap

_POOL_BYTES = 2 << 30
_START_METHOD = "VLLM_WORKER_MULTIPROC_METHOD"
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
    def register_triton_kernel_overrides(cls) -> None:
        """Before the model is built, since a delta net's layer takes hold of its kernel then."""
        from vllm_patches_cpu import recurrent, state_copies

        super().register_triton_kernel_overrides()
        recurrent.install()
        state_copies.install()

    @classmethod
    def get_attn_backend_cls(cls, selected_backend: Any, attn_selector_config: Any, **kwargs: Any) -> str:
        if attn_selector_config.use_sparse:
            raise ValueError("the CPU platform has no sparse attention")
        from vllm_patches_cpu import kernels

        # Here, because this is the one call that a worker makes before its first step in every release.
        kernels.install()
        if attn_selector_config.use_mla:
            return f"{__package__}.latent_attention.TorchLatentBackend"
        # Of vLLM's own backends none runs here, but one that a plugin has registered may.
        if selected_backend is not None and selected_backend.name == "CUSTOM":
            return selected_backend.get_path()
        return f"{__package__}.attention.TorchAttentionBackend"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return f"{__package__}.communicator.TorchCommunicator"

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        _change_defaults()

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        parallel = vllm_config.parallel_config
        in_process = parallel.distributed_executor_backend == "uni"
        asynchronous = vllm_config.scheduler_config.async_scheduling
        start_method = os.environ.get(_START_METHOD)
        super().check_and_update_config(_hiding_mla(vllm_config))
        _restore_start_method(start_method)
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
        """Ask the attention backend, as a GPU's platform does. vLLM's CPU platform prefers 128."""
        Platform.update_block_size_for_backend.__func__(cls, vllm_config)


def _hiding_mla(vllm_config: Any) -> Any:
    """For MLA, vLLM's CPU platform would fix the block size, and turn off prefix caching and chunked prefill.

    The copy shares every part but the model's with the original, so all other changes reach that.
    """
    if not getattr(vllm_config.model_config, "use_mla", False):
        return vllm_config
    without_model = copy.copy(vllm_config)
    without_model.model_config = None
    return without_model


def _restore_start_method(chosen: str | None) -> None:
    """vLLM's CPU platform always spawns. On a GPU `LLM` forks, `vllm serve` spawns, and a user may choose."""
    from vllm.utils import system_utils

    if chosen is not None:
        os.environ[_START_METHOD] = chosen
    # Releases without this function fork with OpenMP's threads running, and the child can deadlock.
    elif hasattr(system_utils, "_release_libgomp_threads"):
        os.environ.pop(_START_METHOD, None)


@functools.cache
def _change_defaults() -> None:
    def synchronous_unless_asked(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        """vLLM's CPU platform always turns asynchronous scheduling off. Here it is only off by default."""
        self.async_scheduling = bool(self.async_scheduling)
        return original(self, *args, **kwargs)

    wrap("vllm.engine.arg_utils:EngineArgs.create_model_config", synchronous_unless_asked)


def _share_memory_nodes(original: Callable[..., list[int]], *args: Any, **kwargs: Any) -> list[int]:
    """vLLM gives data-parallel rank N the NUMA node N. A rank whose node does not exist may use any."""
    return original(*args, **kwargs) or cpu_resource_utils.get_memory_affinity()


wrap("vllm.utils.cpu_resource_utils:get_visible_memory_node", _share_memory_nodes)
offloading.install_runtime()
