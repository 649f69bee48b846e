"""Real vLLM objects on a machine with no GPU. Only scenarios import this; see `isolation`."""

import contextlib
import importlib
import json
import tempfile
from pathlib import Path

import torch
import vllm
import vllm.platforms
from torch.overrides import TorchFunctionMode
from vllm.platforms.interface import Platform, PlatformEnum

from tests.patches.isolation import release_is


class BarePlatform(Platform):
    """An out-of-tree platform that overrides nothing of the runner and keeps CUDA graph modes."""

    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"

    @classmethod
    def is_pin_memory_available(cls):
        return False

    @classmethod
    def support_static_graph_mode(cls):
        return True

    @classmethod
    def import_kernels(cls):
        pass


class Redirect(TorchFunctionMode):
    """Puts tensors that are asked for on one device on another. On meta they have a size and no memory."""

    def __init__(self, source, destination):
        super().__init__()
        self.source, self.destination = source, destination

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function is not torch.device:
            args = [
                self._moved(argument) if isinstance(argument, torch.device) else argument for argument in args
            ]
            if "device" in kwargs:
                kwargs["device"] = self._moved(kwargs["device"])
        return function(*args, **kwargs)

    def _moved(self, device):
        return self.destination if str(device).startswith(self.source) else device


def make_config(**options):
    from vllm.config import CacheConfig, ModelConfig, VllmConfig

    with model_folder() as folder:
        model = ModelConfig(
            model=folder, skip_tokenizer_init=True, dtype="float32", **options.pop("model", {})
        )
        return VllmConfig(model_config=model, cache_config=CacheConfig(block_size=16), **options)


@contextlib.contextmanager
def model_folder():
    sizes = {"hidden_size": 64, "word_embed_proj_dim": 64, "ffn_dim": 64, "max_position_embeddings": 64}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 128}
    with tempfile.TemporaryDirectory() as folder:
        config = {"model_type": "opt", "architectures": ["OPTForCausalLM"], **sizes, **counts}
        Path(folder, "config.json").write_text(json.dumps(config))
        yield folder


@contextlib.contextmanager
def single_worker():
    from vllm.config import set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel

    config = make_config()
    with tempfile.TemporaryDirectory() as folder, set_current_vllm_config(config):
        init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        initialize_model_parallel(1, 1)
        yield config


def bare(cls, **attributes):
    """A real object whose constructor needs a GPU, with only what the method under test reads."""
    instance = object.__new__(cls)
    vars(instance).update(attributes)
    return instance


def runner_class():
    module = "gpu_model_runner" if release_is("<0.34") else "gpu.model_runner"
    return importlib.import_module(f"vllm.v1.worker.{module}").GPUModelRunner


# Before anything takes its own reference to the platform.
vllm.platforms.current_platform = BarePlatform()
# Registered by class, or vLLM starts another Python to look at it.
vllm.ModelRegistry.register_model(
    "OPTForCausalLM", importlib.import_module("vllm.model_executor.models.opt").OPTForCausalLM
)
runner_class()
for name in (
    "compilation.backends",
    "engine.arg_utils",
    "v1.worker.gpu_worker",
    "v1.attention.backends.flashinfer",
):
    importlib.import_module(f"vllm.{name}")
# The first one imports much more, which every scenario would otherwise do again.
make_config()
