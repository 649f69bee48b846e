"""The wrappers of the model runner's methods."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import torch

from vllm_patches.patches.device_sync import followers, streams

_COMPUTE_UNITS = ("multi_processor_count", "max_compute_units")


def as_device(given: Any) -> Any:
    """A name gains the current index, which vLLM reads. A `torch.device` is left as it is."""
    if not isinstance(given, str):
        return given
    try:
        device = torch.device(given)
    except RuntimeError as error:
        raise ValueError(
            f"the model runner's device {given!r} is not one that torch knows: {error}"
        ) from None
    module = getattr(torch, device.type, None)
    if device.index is not None or module is None or not module.is_available():
        return device
    index = module.current_device()
    return torch.device(device.type, index) if isinstance(index, int) else device


def take_device(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    call = inspect.signature(original).bind(*args, **kwargs)
    device = call.arguments["device"] = as_device(call.arguments["device"])
    followers.follow(device)
    original(*call.args, **call.kwargs)


def on_own_device(original: Callable[[Any], Any], runner: Any) -> Any:
    followers.follow(as_device(runner.device))
    return original(runner)


def sync_device(original: Callable[[Any], None], runner: Any) -> None:
    device = as_device(runner.device)
    return streams.synchronize(device) if streams.is_followed(device) else original(runner)


def init_device_properties(original: Callable[[Any], None], runner: Any) -> None:
    device = runner.device = as_device(runner.device)
    if not streams.is_followed(device):
        return original(runner)
    describe = getattr(torch.get_device_module(device), "get_device_properties", None)
    runner.device_properties = describe(device) if describe else None
    runner.num_sms = _compute_units(device, runner.device_properties)
    if runner.num_sms is None:
        # vLLM divides by `num_sms` to decide whether to use cascade attention.
        runner.cascade_attn_enabled = False


def _compute_units(device: torch.device, properties: Any) -> int | None:
    from vllm.platforms import current_platform

    if current_platform.device_type == device.type and hasattr(type(current_platform), "num_compute_units"):
        with contextlib.suppress(NotImplementedError):
            return current_platform.num_compute_units(device.index or 0)
    return next((getattr(properties, name) for name in _COMPUTE_UNITS if hasattr(properties, name)), None)
