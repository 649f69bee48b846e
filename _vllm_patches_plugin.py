"""The package's entry points.

vLLM swallows an error from importing a plugin, but not one from calling it. Importing `vllm_patches` raises
on a malformed setting, so that import has to happen in the call, and these functions outside the package.
"""

import sys


def apply() -> None:
    from vllm_patches.core.registry import registry

    registry.apply_all()
    registry.warn_of_unknown_variables()
    registry.enforce_strict()


def cpu_platform() -> str | None:
    from vllm_patches_cpu import activate

    return activate()


def command_line() -> int:
    try:
        from vllm_patches.cli import main
    except ValueError as error:
        print(f"vllm-patches: {error}", file=sys.stderr)
        return 2
    return main()
