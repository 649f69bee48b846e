"""vLLM's entry points.

vLLM swallows an error from importing a plugin, but not one from calling it. Importing `vllm_patches` raises
on a malformed setting, so that import has to happen in the call, and these functions outside the package.
"""

import os


def apply() -> None:
    import vllm_patches
    from vllm_patches.core.registry import registry

    vllm_patches.apply_all()
    registry.enforce_strict()


def cpu_platform() -> str | None:
    if not os.environ.get("VLLM_PATCHES_CPU_PLATFORM"):
        return None
    from vllm_patches.cpu_platform import activate

    return activate()
