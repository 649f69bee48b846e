"""A `torch` for the runner's modules alone, in which `torch.cuda`'s streams are those of another device."""

from types import ModuleType
from typing import Any

import torch

from vllm_patches.patches.device_sync import streams


def view_for(device: torch.device) -> ModuleType:
    if not streams.is_followed(device):
        return torch
    api = streams.api_for(device)
    changed: dict[str, Any] = {"cuda": _view(torch.cuda, api)}
    if not streams.has_streams(device):
        # What upstream has made portable still assumes an accelerator.
        changed |= {"Stream": api["Stream"], "Event": api["Event"]}
        if hasattr(torch, "accelerator"):
            changed["accelerator"] = _view(torch.accelerator, api)
    return _view(torch, changed)


def _view(real: ModuleType, changed: dict[str, Any]) -> ModuleType:
    def look_up(name: str) -> Any:
        value = getattr(real, name)
        return changed[name] if name in changed and not _was_rebound(value) else value

    view = ModuleType(real.__name__)
    view.__getattr__ = look_up  # type: ignore[method-assign]
    return view


def _was_rebound(value: Any) -> bool:
    """vLLM's CPU and XPU workers, and some plugins, rebind these names. Theirs do not mix with ours."""
    if isinstance(value, ModuleType):
        return False
    owner = getattr(getattr(value, "func", value), "__module__", None) or ""
    stock = owner in ("torch", "torch._C") or owner.startswith(("torch.cuda", "torch.accelerator"))
    return owner.startswith(("vllm", "torch")) and not stock
