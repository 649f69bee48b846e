"""Runs the official vLLM wheel, with its real scheduler and GPU model runner, on a machine with no GPU.

Nothing here may import `vllm_patches`. vLLM loads a platform long before its general plugins, so the patches
would arrive sooner than they do on a GPU, and tests on this platform would miss faults at the start.
"""

import os

_TOGGLE = "VLLM_PATCHES_CPU_PLATFORM"
_ON = ("1", "true", "yes", "on")
_OFF = ("", "0", "false", "no", "off")
_DEFAULTS = {
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}


def activate() -> str | None:
    """The platform's class if it is turned on. vLLM calls this before it looks for Triton."""
    if not _is_on():
        return None
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    if os.path.exists("/sys/class/net/lo"):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    return f"{__name__}.platform.TorchCpuPlatform"


def _is_on() -> bool:
    """Accepts what the toggles of `vllm_patches` accept, spaces and quotes from an env file included."""
    text = os.environ.get(_TOGGLE, "").strip().strip("'\"").strip()
    if text.lower() not in _ON + _OFF:
        raise ValueError(f"{_TOGGLE}={text!r}: expected 1/0, true/false, yes/no or on/off")
    return text.lower() in _ON
