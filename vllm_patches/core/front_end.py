"""vLLM's Rust front end, which runs none of the Python that serves HTTP."""

import os

from vllm_patches.core.patch import Unsupported

VARIABLE = "VLLM_USE_RUST_FRONTEND"


def is_rust() -> bool:
    """Under `auto`, vLLM keeps to Python beside a plugin such as ours. It hands its choice on as 0 or 1."""
    return os.environ.get(VARIABLE, "").strip().lower() not in ("", "0", "false", "auto")


def must_be_python() -> None:
    if is_rust():
        raise Unsupported(f"patches do not reach vLLM's Rust front end; set {VARIABLE}=0")
