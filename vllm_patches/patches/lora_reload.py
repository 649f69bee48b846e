"""vLLM's block hashes name an adapter's path and not its weights. This adds the weights, once they change."""

import contextlib
import os
import threading
from collections.abc import Callable
from contextvars import ContextVar
from hashlib import sha256
from typing import Any

from vllm_patches.core.patch import Patch, Target

Original = Callable[..., Any]
# A request hashes its prompt while it is being built.
_arriving: ContextVar[str] = ContextVar("lora_version", default="")
# Requests arrive in another thread than the one that loads adapters.
_lock = threading.Lock()


class Versions:
    def __init__(self) -> None:
        self.by_id: dict[int, str] = {}
        self._first: dict[tuple[str, str], str] = {}

    def of(self, lora: Any) -> str:
        """Of an adapter that is loaded or used. Empty for the first weights under its name and path."""
        if lora.load_inplace or lora.lora_int_id not in self.by_id:
            self.by_id[lora.lora_int_id] = _stamp(lora.lora_path)
        stamp = self.by_id[lora.lora_int_id]
        return "" if self._first.setdefault((lora.lora_name, lora.lora_path), stamp) == stamp else stamp


def _stamp(folder: str) -> str:
    """Files that have not changed keep their cached KV. Where they cannot be seen, each load is new."""
    with contextlib.suppress(OSError), os.scandir(os.path.expanduser(folder)) as entries:
        found = ((entry.name, entry.stat()) for entry in entries if entry.is_file())
        files = sorted((name, one.st_size, one.st_mtime_ns, one.st_ctime_ns) for name, one in found)
        return sha256(ascii(files).encode()).hexdigest()
    return os.urandom(16).hex()


def _versions(engine: Any) -> Versions:
    return vars(engine).setdefault("lora_versions", Versions())


def add_lora(original: Original, self: Any, lora_request: Any) -> bool:
    with _lock:
        _versions(self).of(lora_request)
    try:
        return original(self, lora_request)
    except Exception:
        # The workers may have either weights now.
        _versions(self).by_id[lora_request.lora_int_id] = os.urandom(16).hex()
        raise


def remove_lora(original: Original, self: Any, lora_id: int) -> bool:
    with _lock:
        _versions(self).by_id.pop(lora_id, None)
    return original(self, lora_id)


def preprocess(original: Original, self: Any, request: Any) -> Any:
    if not request.lora_request:
        return original(self, request)
    with _lock:
        version = _versions(self).of(request.lora_request)
    if version and getattr(request, "block_hashes", None):
        # A front end has made these without the version.
        request.block_hashes = None
    token = _arriving.set(version)
    try:
        result = original(self, request)
    finally:
        _arriving.reset(token)
    result[0].lora_version = version
    return result


def hash_keys(original: Original, request: Any) -> list[Any]:
    keys = original(request)
    version = keys and (getattr(request, "lora_version", "") or _arriving.get())
    return [*keys, ("lora_version", version)] if version else keys


_CORE = "vllm.v1.engine.core"
PATCH = Patch(
    name="lora_reload",
    purpose="Keep an adapter that was reloaded from the same path from reading the old one's cached KV.",
    upstream="https://github.com/vllm-project/vllm/issues/42125",
    remove_when="vLLM's block hashes name an adapter's weights",
    versions=">=0.30",
    tested="0.36.0",
    optional=True,
    targets=[
        Target(
            "vllm.v1.core.kv_cache_utils", "_gen_lora_extra_hash_keys", wrap=hash_keys, params=["request"]
        ),
        Target(_CORE, "EngineCore.add_lora", wrap=add_lora, params=["lora_request"]),
        Target(_CORE, "EngineCore.remove_lora", wrap=remove_lora, params=["lora_id"]),
        Target(_CORE, "EngineCore.preprocess_add_request", wrap=preprocess, params=["request"]),
    ],
)
