"""The runner's modules, and the `torch` that they see. On CUDA it stays the real one."""

from typing import Any

from vllm_patches.core.patch import Undo

_namespaces: dict[str, dict[str, Any]] = {}
_real: Any = None
_device: Any = None
_view: Any = None


def add(namespace: dict[str, Any]) -> Undo:
    global _real
    if "torch" not in namespace:
        return lambda: None
    _real = namespace["torch"]
    _namespaces[namespace["__name__"]] = namespace
    namespace["torch"] = _view or _real

    def undo() -> None:
        global _device, _view
        namespace["torch"] = _real
        # A module that was imported again has been added twice.
        _namespaces.pop(namespace["__name__"], None)
        if not _namespaces:
            _device = _view = None

    return undo


def follow(device: Any) -> None:
    """A process has one runner's device at a time: the latest."""
    global _device, _view
    if device == _device:
        return
    from vllm_patches.patches.device_sync.torch_view import view_for

    _device, _view = device, view_for(device)
    for namespace in _namespaces.values():
        namespace["torch"] = _view
