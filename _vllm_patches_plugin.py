"""The package's entry points.

vLLM swallows an error from importing a plugin, but not one from calling it. Importing `vllm_patches` raises
on a malformed setting, so that import has to happen in the call, and these functions outside the package.
"""

import functools
import sys
from types import ModuleType
from typing import Any


def apply() -> None:
    from vllm_patches.core.registry import registry

    registry.apply_all()
    registry.warn_of_unknown_variables()
    registry.enforce_strict()


def cpu_platform() -> str | None:
    from vllm_patches_cpu import activate

    # vLLM calls platform plugins as it is imported: this package's only chance to run before `LLM()`.
    _accept_the_patches_arguments()
    return activate()


def command_line() -> int:
    try:
        from vllm_patches.cli import main
    except ValueError as error:
        print(f"vllm-patches: {error}", file=sys.stderr)
        return 2
    return main()


def _accept_the_patches_arguments() -> None:
    """Let a call such as `LLM(gap_policy_name=...)` work with no import of `vllm_patches`, patch on or off.

    `EngineArgs` refuses unknown arguments before it loads the plugin that would add ours. So a call that has
    an unknown one loads the plugins first. Every other call, and every other process, loads them as usual.
    """
    import wrapt

    # The program is in the middle of importing one of these, and only the other's hook sees a whole module.
    for module in ("vllm.engine.arg_utils", "vllm.entrypoints.llm"):
        wrapt.register_post_import_hook(_load_plugins_before_refusing, module)


def _load_plugins_before_refusing(module: ModuleType) -> None:
    engine_args = getattr(module, "EngineArgs", None)
    if engine_args is None or "vllm_patches" in sys.modules or hasattr(engine_args.__init__, "loads_plugins"):
        return
    original = engine_args.__init__

    @functools.wraps(original)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.keys() - engine_args.__dataclass_fields__.keys():
            from vllm.plugins import load_general_plugins

            before = engine_args.__init__
            load_general_plugins()
            if engine_args.__init__ is not before:
                return engine_args.__init__(self, *args, **kwargs)
        return original(self, *args, **kwargs)

    vars(init)["loads_plugins"] = True
    engine_args.__init__ = init
