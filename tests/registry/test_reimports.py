"""Modules that run a second time, by a reload or after being dropped from `sys.modules`."""

import importlib
import sys

import pytest

from tests.registry.toys import arm, first, states, toy, wrap
from vllm_patches import Target


def drop_and_import(name):
    del sys.modules[name]
    return importlib.import_module(name)


def reload(name):
    return importlib.reload(sys.modules[name])


def count_edits(table):
    table["edits"] = table.get("edits", 0) + 1
    return table.clear


pytestmark = pytest.mark.parametrize("again", [drop_and_import, reload])


def test_it_is_patched_again_at_once_and_each_time_and_a_revert_undoes_all(registry, log, again):
    limit = Target("vllm.first", "LIMIT", replace=lambda old: old + 1)
    arm(registry, toy(wrap(), wrap("Base.method"), limit, Target("vllm.first", "TABLE", edit=count_edits)))
    old_function, old_class, loader = first().double, first().Base, type(first().__loader__)
    for _ in range(2):
        module = again("vllm.first")
        assert (module.double(1), module.Base().method(1), module.LIMIT) == (3, 2, 11)
        assert module.TABLE == {"edits": 1}
    assert (old_function(1), old_class().method(1)) == (3, 2)
    assert type(module.__loader__) is type(module.__spec__.loader) is loader
    assert (states(registry), log) == (["applied"], ["INFO toy: applied"])
    registry.revert_all()
    assert (module.double(1), module.Base().method(1), module.LIMIT, old_function(1)) == (2, 1, 10, 2)
    assert again("vllm.first").double(1) == 2


def test_what_it_takes_from_another_module_is_not_patched_twice(registry, site, again):
    site.write("vllm/outer/__init__.py", "from vllm.first import TABLE, Base\nfrom .inner import one")
    site.write("vllm/outer/inner.py", "def one(): return 1")
    table = Target("vllm.outer", "TABLE", edit=count_edits)
    arm(registry, toy(wrap("Base.method", "vllm.outer"), wrap("one", "vllm.outer"), table))
    importlib.import_module("vllm.outer")
    module = again("vllm.outer")
    assert (module.Base().method(1), module.one(), module.TABLE) == (2, 2, {"edits": 1})
    assert states(registry) == ["applied"]


def test_if_the_target_has_gone_meanwhile_the_status_says_so(registry, site, again):
    arm(registry, toy(wrap(params=["x"])))
    first()
    site.write("vllm/first.py", "def double(y): return 2 * y")
    assert again("vllm.first").double(1) == 2
    assert states(registry) == ["unsupported"]
