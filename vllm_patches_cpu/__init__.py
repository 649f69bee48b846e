"""Runs the official vLLM wheel, with its real scheduler and GPU model runner, on a machine with no GPU."""

import os

from vllm_patches.core.settings import CPU_PLATFORM

_DEFAULTS = {
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}


def activate() -> str | None:
    """The platform's class if it is turned on. vLLM calls this before it looks for Triton."""
    if not CPU_PLATFORM.read():
        return None
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    if os.path.exists("/sys/class/net/lo"):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    return f"{__name__}.platform.TorchCpuPlatform"
