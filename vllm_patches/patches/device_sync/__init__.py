"""Makes vLLM's model runners follow their own device, where they assume CUDA."""

import inspect
from typing import Any

from vllm_patches.core.imports import module_exists
from vllm_patches.core.notes import note
from vllm_patches.core.patch import NotNeeded, Patch, Target
from vllm_patches.patches.device_sync import followers

_V1 = "vllm.v1.worker.gpu_model_runner"
_V2_PARTS = "vllm.v1.worker.gpu"
_V2 = f"{_V2_PARTS}.model_runner"
_GRAMMARS = f"{_V2_PARTS}.structured_outputs"


def _method(module: str, attribute: str, wrapper: str, versions: str, **options: Any) -> Target:
    wrap = f"vllm_patches.patches.device_sync.runner:{wrapper}"
    return Target(module, attribute, wrap=wrap, versions=versions, **options)


def _constructor(module: str, name: str, versions: str, **options: Any) -> Target:
    return _method(module, f"{name}.__init__", "take_device", versions, params=["device"], **options)


def _streams_of(module: str, versions: str) -> Target:
    return Target(module, "__dict__", edit=followers.add, versions=versions, optional=True)


def _unless_portable(sync_device: Any) -> None:
    if "cuda" not in inspect.unwrap(sync_device).__code__.co_names:
        raise NotNeeded("vLLM's _sync_device no longer calls torch.cuda")


def _if_it_has_a_device(constructor: Any) -> None:
    """For a build from source, whose number does not say which side of the change it is on."""
    if "device" not in inspect.signature(constructor).parameters:
        raise NotNeeded("vLLM's structured outputs no longer have a stream")


def _note_what_is_gone(constructor: Any) -> None:
    if not module_exists(_V1):
        gone = "this vLLM has no _sync_device or _init_device_properties to patch"
        note(PATCH.name, "gone", f"device names, streams and events follow the runner; {gone}")


PATCH = Patch(
    name="device_sync",
    purpose="Let a model runner synchronise, describe and stream on a device that is not CUDA.",
    upstream="https://github.com/vllm-project/vllm/pull/20698",
    remove_when="the runner takes no stream or event from torch.cuda",
    versions=">=0.10",
    tested="0.36.0",
    targets=[
        _constructor(_V1, "GPUModelRunner", "<0.34"),
        _method(_V1, "GPUModelRunner._sync_device", "sync_device", "<0.34", check=_unless_portable),
        _method(_V1, "GPUModelRunner._init_device_properties", "init_device_properties", "<0.32"),
        _streams_of(_V1, "<0.34"),
        _constructor(_V2, "GPUModelRunner", ">=0.12", check=_note_what_is_gone),
        _method(_V2, "GPUModelRunner.main_stream", "on_own_device", ">=0.17", optional=True),
        _streams_of(_V2, ">=0.12"),
        _streams_of(f"{_V2_PARTS}.async_utils", ">=0.12"),
        _streams_of(f"{_V2_PARTS}.buffer_utils", ">=0.14,<0.17"),
        _streams_of(f"{_V2_PARTS}.spec_decode.utils", ">=0.16"),
        _streams_of(f"{_V2_PARTS}.spec_decode.adaptive_verification", ">=0.28"),
        _streams_of(f"{_V2_PARTS}.model_states.prompt_embeds", ">=0.36"),
        _constructor(
            _GRAMMARS, "StructuredOutputsWorker", ">=0.16,<0.36", optional=True, check=_if_it_has_a_device
        ),
        _streams_of(_GRAMMARS, ">=0.16,<0.36"),
        _constructor(f"{_V2_PARTS}.pp_utils", "PPHandler", ">=0.23", optional=True),
        _streams_of(f"{_V2_PARTS}.pp_utils", ">=0.23"),
        _streams_of(f"{_V2_PARTS}.ubatch_utils", ">=0.30"),
        _streams_of("vllm.v1.worker.ubatching", ">=0.11"),
        _streams_of("vllm.v1.worker.gpu_ubatch_wrapper", ">=0.11,<0.34"),
    ],
)
