"""Judging from its code whether a function that took the place of one of ours can still call ours."""

import contextlib
import functools
import inspect
from collections import deque
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType

# Bounds on the search: objects in all, references away from the candidate, and items of one container.
_MOST_OBJECTS, _MOST_STEPS, _MOST_ITEMS = 2000, 6, 100


def may_call(candidate: object, ours: object, owner: object, inherited_name: str = "") -> bool:
    """False only if nothing that `candidate` refers to leads to `ours`. True is no proof that it calls it.

    `owner` is the class or module that holds `candidate`, where it may have put the original aside. For a
    subclass's method, `inherited_name` is its name: naming that, as in `super().name`, reaches ours too.
    """
    stock = inspect.unwrap(ours) if callable(ours) else None
    queue, visited = deque([(candidate, 0)]), {id(stock)}
    while queue and len(visited) < _MOST_OBJECTS:
        value, steps = queue.popleft()
        if value is ours:
            return True
        if id(value) in visited or steps == _MOST_STEPS:
            continue
        visited.add(id(value))
        if type(value) is FunctionType and inherited_name in _names_in(value.__code__):
            return True
        queue.extend((other, steps + 1) for other in _referents(value, owner))
    return False


def _referents(value: object, owner: object) -> Iterator[object]:
    kind = type(value)
    if type(value) is FunctionType:
        yield from _used_by(value, owner)
    elif type(value) is dict:
        yield from list(value.values())[:_MOST_ITEMS]
    elif type(value) is list or type(value) is tuple:
        yield from value[:_MOST_ITEMS]
    elif isinstance(value, functools.partial | functools.partialmethod):
        yield from (value.func, value.args, value.keywords)
    elif not issubclass(kind, type | ModuleType):
        for name in ("__func__", "__self__", "__wrapped__", "fget", "__dict__"):
            with contextlib.suppress(Exception):
                yield object.__getattribute__(value, name)


def _used_by(function: FunctionType, owner: object) -> Iterator[object]:
    """Not `__wrapped__` unless the code names it: `functools.wraps` sets that on any replacement."""
    names = _names_in(function.__code__)
    values = [function.__globals__[name] for name in names if name in function.__globals__]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):
            values.append(cell.cell_contents)
    yield from (*values, function.__defaults__, function.__kwdefaults__)
    for holder in (function, owner, *(one for one in values if issubclass(type(one), type | ModuleType))):
        namespace = vars(holder)
        yield from [namespace[name] for name in names if name in namespace]


def _names_in(code: CodeType) -> set[str]:
    nested = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*nested)


def describe(function: object) -> str:
    function = getattr(function, "__func__", function)
    if type(function) is FunctionType:
        # Not `__module__` and `__qualname__`, which `functools.wraps` copies from the original.
        return f"{function.__globals__.get('__name__')}.{function.__code__.co_name}"
    return f"a {type(function).__name__}"
