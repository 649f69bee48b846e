"""Breakable CUDA graphs, for which vLLM traces nothing and ignores `splitting_ops`.

There vLLM interrupts a capture only at functions that carry its decorator `eager_break_during_capture`.
For the length of a capture, this puts that decorator in front of each listed op, in torch's dispatcher.
"""

import contextlib
from collections.abc import Callable
from typing import Any

from vllm_patches.core.notes import note
from vllm_patches.patches.splitting_ops import names, ops

# Every call passes this key just before its device's kernel, and custom ops leave it free. So a kernel here
# is reached however the op is called, and displaces nothing.
_BEFORE_THE_KERNEL = "BackendSelect"


def is_enabled(config: Any) -> bool:
    import vllm.envs

    # Before 0.34, vLLM keeps its decision in the variable alone.
    decided = getattr(config, "use_breakable_cudagraph", None)
    return getattr(vllm.envs, "VLLM_USE_BREAKABLE_CUDAGRAPH", False) if decided is None else decided


def capture_with_breaks(original: Callable[..., Any], wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    overloads = _overloads_to_break_at(wrapper.compilation_config)
    if not overloads:
        return original(wrapper, *args, **kwargs)
    import torch

    note("splitting_ops", "breaks", f"breakable graphs break at {', '.join(op.name() for op in overloads)}")
    with contextlib.ExitStack() as registrations:
        for op in overloads:
            library = torch.library.Library(op.namespace, "IMPL")
            registrations.callback(library._destroy)
            library.impl(op.name(), _breaking_kernel(op), _BEFORE_THE_KERNEL, with_keyset=True)
        return original(wrapper, *args, **kwargs)


def _overloads_to_break_at(config: Any) -> list[Any]:
    listed = (names.respell(name, "::") for name in (*(config.splitting_ops or ()), *ops.vendor_ops()))
    # vLLM has decorated those of its own ops that need it.
    found = [op for name in ops.without_vllms_defaults(listed) for op in ops.registered_overloads(name)]
    usable = []
    for op in dict.fromkeys(found):
        if why := _why_it_cannot_break(op):
            ops.report_no_effect(
                op.name(),
                f"breakable graphs cannot break at {op.name()}, because {why}; "
                "set VLLM_USE_BREAKABLE_CUDAGRAPH=0 to split a compiled graph instead",
            )
        else:
            usable.append(op)
    return usable


def _why_it_cannot_break(op: Any) -> str:
    if op._schema.returns:
        # The graph after the break would go on reading the tensor that was returned during the capture.
        return "it returns its result instead of writing it to an argument"
    if op.has_kernel_for_dispatch_key(_BEFORE_THE_KERNEL):
        return f"it has a {_BEFORE_THE_KERNEL} kernel of its own"
    return ""


def _breaking_kernel(op: Any) -> Callable[..., None]:
    import torch
    from vllm.compilation.breakable_cudagraph import eager_break_during_capture

    def run(keys: Any, *args: Any, **kwargs: Any) -> None:
        op.redispatch(keys.remove(getattr(torch.DispatchKey, _BEFORE_THE_KERNEL)), *args, **kwargs)

    return eager_break_during_capture(run)
