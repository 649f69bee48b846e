"""The stream and event API of `torch.cuda`, for any device."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import torch

_CUDA_ONLY_EVENT_OPTIONS = ("blocking", "interprocess", "external")


def is_followed(device: Any) -> bool:
    """CUDA is what vLLM assumes, and a device with no module in torch (meta, xla) gives nothing to follow."""
    return isinstance(device, torch.device) and device.type != "cuda" and hasattr(torch, device.type)


def has_streams(device: torch.device) -> bool:
    """`torch.cpu.Stream` is a placeholder that cannot even be waited for."""
    module = torch.get_device_module(device)
    return hasattr(module, "current_stream") and hasattr(getattr(module, "Stream", None), "synchronize")


def synchronize(device: torch.device) -> None:
    """A device whose module cannot synchronise has nothing in flight."""
    getattr(torch.get_device_module(device), "synchronize", lambda: None)()


def api_for(device: torch.device) -> dict[str, Any]:
    """What stands in for each name of `torch.cuda`."""
    api = _own_streams(torch.get_device_module(device)) if has_streams(device) else _one_queue(device)
    return {**api, "synchronize": lambda *_, **__: synchronize(device)}


def _own_streams(module: Any) -> dict[str, Any]:
    names = ("Stream", "current_stream", "default_stream", "stream", "set_stream")
    api = {name: getattr(module, name) for name in names if hasattr(module, name)}
    api.setdefault("default_stream", module.current_stream)
    return {**api, "Event": _with_known_options(getattr(module, "Event", torch.Event))}


def _with_known_options(event: Callable[..., Any]) -> Callable[..., Any]:
    try:
        known = set(inspect.signature(event).parameters)
    except ValueError:
        known = set()
    unknown = set(_CUDA_ONLY_EVENT_OPTIONS) - known
    return lambda *args, **options: event(*args, **{k: v for k, v in options.items() if k not in unknown})


class _InOrder:
    """Stream and event of a device with one queue: order is given, and only the host has to wait."""

    device: torch.device

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def synchronize(self) -> None:
        synchronize(self.device)

    def query(self) -> bool:
        self.synchronize()
        return True

    def record_event(self, event: Any = None) -> Any:
        return event or self

    def _in_order_already(self, *args: Any, **kwargs: Any) -> None:
        pass

    record = wait = wait_event = wait_stream = __exit__ = _in_order_already

    def __enter__(self) -> "_InOrder":
        return self


def _one_queue(device: torch.device) -> dict[str, Any]:
    make = type("InOrder", (_InOrder,), {"device": device})
    api: dict[str, Any] = dict.fromkeys(("Stream", "Event", "current_stream", "default_stream"), make)
    return {**api, "stream": contextlib.nullcontext, "set_stream": lambda stream: None}
