"""What the registry itself needs from vLLM, whichever patches are on."""

import functools
import os
from collections.abc import Callable, Collection
from typing import Any

from vllm_patches.core.patch import Patch, Target, Undo

# Between them these end the start of every kind of vLLM process.
_STARTS = (
    ("vllm.engine.arg_utils", "EngineArgs.create_engine_config"),
    ("vllm.v1.engine.llm_engine", "LLMEngine.__init__"),
    ("vllm.v1.engine.async_llm", "AsyncLLM.__init__"),
    # An engine in a process of its own loads plugins inside its constructor, too late to wrap that.
    ("vllm.v1.core.sched.scheduler", "Scheduler.__init__"),
    ("vllm.v1.worker.worker_base", "WorkerWrapperBase.initialize_from_config"),
    ("vllm.worker.worker_base", "WorkerWrapperBase.initialize_from_config"),
)


def declare_variables(names: Collection[str]) -> Patch:
    """Registered variables draw no warning and travel to Ray workers, but would enter the compile key."""

    def add(table: dict[str, Callable[[], Any]]) -> Undo:
        added = [name for name in names if name not in table]
        table.update({name: functools.partial(os.environ.get, name) for name in added})

        def undo() -> None:
            for name in added:
                table.pop(name, None)

        return undo

    def without_ours(original: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        return {name: value for name, value in original().items() if name not in names}

    return Patch(
        name="variables",
        purpose="Make our variables known to vLLM.",
        targets=[
            Target("vllm.envs", "environment_variables", edit=add, optional=True),
            Target("vllm.envs", "compile_factors", wrap=without_ours, optional=True),
        ],
    )


def check_after_start(check: Callable[[], None]) -> Patch:
    """Look at the patches again once vLLM and every add-on have been loaded.

    By then an add-on may have replaced a wrapper. And strict mode can raise here, which it cannot do inside
    an import without breaking other people's hooks.
    """

    def then_check(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        check()
        return result

    return Patch(
        name="strict",
        purpose="Warn, or stop vLLM's start, if a patch has no effect.",
        targets=[Target(module, attribute, wrap=then_check, optional=True) for module, attribute in _STARTS],
    )
