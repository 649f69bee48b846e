"""Standing in for a patch that adds engine arguments, so that turning it off does not stop vLLM's start."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

from vllm_patches.core.patch import Patch, Target

Original = Callable[..., Any]

_ARG_UTILS = "vllm.engine.arg_utils"


def stand_in(unclaimed: Callable[[], Sequence[str]], warn: Callable[[Collection[str]], None]) -> Patch:
    """`unclaimed` gives the arguments that no patch takes. A patch can fail late, so each call asks anew."""

    def to_ignore(cls: type) -> list[str]:
        # A fork of vLLM may have the argument itself.
        return [name for name in unclaimed() if name not in getattr(cls, "__dataclass_fields__", ())]

    def init(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
        warn([name for name in to_ignore(type(self)) if kwargs.pop(name, None) is not None])
        original(self, *args, **kwargs)

    def add_cli_args(original: Original, *args: Any, **kwargs: Any) -> Any:
        import argparse

        parser = original(*args, **kwargs)
        for name in unclaimed():
            with contextlib.suppress(argparse.ArgumentError):
                flag = f"--{name.replace('_', '-')}"
                parser.add_argument(flag, nargs="?", const=True, help=argparse.SUPPRESS)
        return parser

    def from_cli_args(original: Original, cls: type, args: Any) -> Any:
        engine_args = original(cls, args)
        warn([name for name in to_ignore(cls) if getattr(args, name, None) is not None])
        return engine_args

    wrappers: dict[str, Original] = {
        "EngineArgs.__init__": init,
        "AsyncEngineArgs.__init__": init,
        "EngineArgs.add_cli_args": add_cli_args,
        "EngineArgs.from_cli_args": from_cli_args,
    }
    return Patch(
        name="arguments",
        purpose="Accept and ignore the engine arguments of patches that are not applied.",
        targets=[Target(_ARG_UTILS, name, wrap=wrap, optional=True) for name, wrap in wrappers.items()],
    )
