"""`applied` means that the wrapper is still in the way."""

import functools
from importlib import import_module

import pytest
import wrapt

from tests.registry.toys import arm, first, reason, states, toy, wrap


def start():
    import_module("vllm.engine.arg_utils").EngineArgs().create_engine_config()


def test_a_replaced_wrapper_fails_the_patch_with_one_warning_at_the_start(registry, log):
    arm(registry, toy())
    ours = first().double
    first().double = functools.wraps(ours)(lambda x: 2 * x)
    start()
    registry.apply_all()
    start()
    (warning,) = (line for line in log if line.startswith("WARNING"))
    assert "double has been replaced by" in warning
    assert states(registry) == ["failed"]
    assert "test_replaced_wrappers" in reason(registry)
    first().double = ours
    assert states(registry) == ["applied"]


def test_strict_mode_stops_for_a_replaced_wrapper(registry, monkeypatch):
    monkeypatch.setenv("VLLM_PATCHES_STRICT", "1")
    arm(registry, toy(wrap("Base.method")))
    first().Base.method = lambda self, x: x
    with pytest.raises(RuntimeError, match=r"toy is failed: Base\.method has been replaced"):
        start()


def in_a_closure(cls):
    inner = cls.method
    cls.method = lambda self, x: inner(self, x)


def on_the_class(cls):
    cls.old_method = cls.method
    cls.method = lambda self, x: self.old_method(x)


def in_a_table(cls):
    originals = {"method": cls.method}
    cls.method = lambda self, x: originals["method"](self, x)


def as_a_default(cls):
    cls.method = lambda self, x, inner=cls.method: inner(self, x)


def with_wrapt(cls):
    wrapt.wrap_function_wrapper(cls, "method", lambda wrapped, _, args, kwargs: wrapped(*args, **kwargs))


@pytest.mark.parametrize("add_on", [in_a_closure, on_the_class, in_a_table, as_a_default, with_wrapt])
def test_an_add_on_that_keeps_our_wrapper_and_calls_it_changes_nothing(registry, add_on):
    arm(registry, toy(wrap("Base.method")))
    add_on(first().Base)
    assert (first().Base().method(1), states(registry)) == (2, ["applied"])
