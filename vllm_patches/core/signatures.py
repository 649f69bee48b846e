"""Comparing a function's parameters with those that we expect. The same rules serve live code and source."""

import inspect
from collections.abc import Iterable
from inspect import Parameter, Signature
from typing import Any

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def signature_of(function: Any) -> Signature | None:
    """None for what is no function, and for the built-in ones that do not tell."""
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        return None


def without_first(signature: Signature) -> Signature:
    """What is left to pass once `self`, or a wrapper's `original`, is given."""
    parameters = list(signature.parameters.values())
    return signature.replace(parameters=parameters[1:]) if _positional(signature) else signature


def wrapper_misfit(original: Signature, wrapper: Signature, params: Iterable[str]) -> str:
    """Why the original's callers could not call the wrapper, worded to follow its name. Empty if they can."""
    wrapper = without_first(wrapper)
    theirs, ours = _positional(original), _positional(wrapper)
    for name in params:
        if name in theirs and name in ours and theirs.index(name) != ours.index(name):
            places = f"parameter {theirs.index(name) + 1}, and the wrapper as {ours.index(name) + 1}"
            return f"takes {name} as {places}"
    for name in _required(original):
        by_place = name in theirs and (
            theirs.index(name) < len(ours) or _has(wrapper, Parameter.VAR_POSITIONAL)
        )
        by_name = original.parameters[name].kind is not Parameter.POSITIONAL_ONLY and (
            name in wrapper.parameters or _has(wrapper, Parameter.VAR_KEYWORD)
        )
        if not (by_place or by_name):
            return f"requires {name}, which the wrapper cannot take"
    if not _has(original, *_VARIADIC):
        for name in _required(wrapper):
            if name in ours[len(theirs) :] and name not in original.parameters:
                return f"has no parameter for the wrapper's {name}"
    return ""


def call_misfit(method: Signature, expected: Signature) -> str:
    """Why a call written for `expected` would mean something else to `method`. Empty if it would not."""
    theirs, ours = _positional(method), _positional(expected)
    # A stranger's wrapper may take everything in `*args`, which says nothing against it.
    compared = len(theirs) if _has(method, Parameter.VAR_POSITIONAL) else len(ours)
    further = [name for name in _required(method) if name not in expected.parameters]
    if theirs[: len(ours)] != ours[:compared] or (further and not _has(expected, Parameter.VAR_POSITIONAL)):
        return f"({', '.join(ours)}), which has become ({', '.join(method.parameters)})"
    return ""


def _positional(signature: Signature) -> list[str]:
    return [name for name, one in signature.parameters.items() if one.kind in _POSITIONAL]


def _required(signature: Signature) -> list[str]:
    parameters = signature.parameters.values()
    return [one.name for one in parameters if one.default is one.empty and one.kind not in _VARIADIC]


def _has(signature: Signature, *kinds: object) -> bool:
    return any(one.kind in kinds for one in signature.parameters.values())
