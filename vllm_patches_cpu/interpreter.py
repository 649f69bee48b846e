"""Triton's interpreter, which runs each kernel that has no stand-in, once for every row of a step."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import triton.language as tl
from triton.runtime import interpreter

from vllm_patches_cpu.changes import replace, wrap

_interpreted = functools.cache(interpreter.InterpretedFunction)
_numpy_types: dict[str, Any] = {}


def _interpret(original: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    """If the program imported Triton before vLLM, Triton's own helpers were declared for a compiler."""
    return _interpreted(function.fn)(*args, **kwargs)


def _numpy_type(original: Callable[[Any], Any], triton_type: Any) -> Any:
    """The original builds its whole table on each call."""
    if type(triton_type) is not tl.dtype:
        return original(triton_type)
    if triton_type.name not in _numpy_types:
        _numpy_types[triton_type.name] = original(triton_type)
    return _numpy_types[triton_type.name]


def _without_overflow_checks(options: Any) -> Any:
    """They take several operations for each one checked, and outside debug mode the result is dropped."""
    return dataclasses.replace(options, sanitize_overflow=False)


def install() -> None:
    wrap("triton.runtime.jit:JITFunction.__call__", _interpret)
    wrap("triton.runtime.interpreter:_get_np_dtype", _numpy_type)
    replace("triton.runtime.interpreter:interpreter_builder.options", _without_overflow_checks)
