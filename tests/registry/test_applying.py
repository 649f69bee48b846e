import asyncio
import inspect
import os
import pickle
import sys
from importlib import import_module

import pytest

from tests.registry.toys import arm, first, reason, second, states, toy, wrap
from vllm_patches import Target

METHODS = ("method", "static", "of_class", "size", "once")


def times_ten(original, x):
    return original(x) * 10


def replacement(attribute="double", new=abs):
    return Target("vllm.first", attribute, replace=lambda old: new)


def add_row(table):
    table["row"] = 1
    return table.clear


def test_a_patch_is_pending_until_its_module_is_imported_and_logs_once(registry, log, capsys):
    [record] = arm(registry, toy())
    assert (record.state, record.reason) == ("pending", "it applies when vllm.first is imported")
    assert "vllm" not in sys.modules
    assert log == []
    first()
    registry.apply_all()
    assert first().double(1) == 3
    assert log == ["INFO toy: applied"]
    assert capsys.readouterr().out == ""


def test_every_kind_of_method_is_wrapped_and_comes_back_as_the_very_same_object(registry):
    before = {**vars(first()), **vars(first().Base)}
    arm(registry, toy(wrap(), replacement("LIMIT", 0), *(wrap(f"Base.{name}") for name in METHODS)))
    base = first().Base()
    assert [base.method(1), base.static(1), base.of_class(1), base.size, base.once] == [2] * 5
    assert first().LIMIT == 0
    registry.revert_all()
    after = {**vars(first()), **vars(first().Base)}
    assert [name for name in before if after[name] is not before[name]] == []
    assert states(registry) == ["disabled"]


def test_after_a_revert_an_import_applies_nothing_until_apply_all(registry):
    arm(registry, toy())
    registry.revert_all()
    assert first().double(1) == 2
    registry.apply_all()
    assert first().double(1) == 3


def test_an_inherited_method_is_wrapped_for_the_subclass_alone(registry):
    arm(registry, toy(wrap("Child.method")))
    assert (first().Base().method(1), first().Child().method(1)) == (1, 2)
    registry.revert_all()
    assert "method" not in vars(first().Child)


def test_a_wrapper_keeps_what_callers_rely_on(registry):
    async def add_later(original, x):
        return await original(x) + 1

    arm(registry, toy(wrap(), wrap("cached"), wrap("later", wrap=add_later)))
    module = first()
    assert pickle.loads(pickle.dumps(module.double)) is module.double
    assert list(inspect.signature(module.double).parameters) == ["x"]
    assert (module.cached(1), module.cached.cache_info().misses) == (2, 1)
    assert inspect.iscoroutinefunction(module.later)
    assert asyncio.run(module.later(1)) == 2


def test_an_earlier_from_import_gets_the_patched_function_and_then_the_original(registry, site):
    site.write("early.py", "from vllm.first import double as twice")
    site.write("late.py", "from vllm.first import double")
    original = import_module("early").twice
    arm(registry, toy())
    assert import_module("early").twice(1) == import_module("late").double(1) == 3
    registry.revert_all()
    assert import_module("early").twice is import_module("late").double is original


def test_a_from_import_in_an_import_cycle_gets_it_too(registry, site):
    site.write("vllm/hen.py", "def lay(): return 1\nimport vllm.egg")
    site.write("vllm/egg.py", "from vllm.hen import lay")
    arm(registry, toy(wrap("lay", "vllm.hen")))
    import_module("vllm.hen")
    assert import_module("vllm.egg").lay() == 2


def test_a_name_that_the_module_only_imported_is_changed_there_alone(registry):
    first()
    arm(registry, toy(wrap("basename", wrap=lambda original, path: "patched")))
    assert (first().basename("a/b"), os.path.basename("a/b")) == ("patched", "b")


def test_reverting_a_replacement_leaves_its_own_name_alone(registry):
    first()
    arm(registry, toy(replacement(new=second().negate)))
    assert first().double(1) == -1
    registry.revert_all()
    assert (first().double(1), second().negate(1)) == (2, -1)


def test_a_module_that_is_half_built_when_we_are_armed_is_patched_as_it_finishes(registry, site):
    site.write("vllm/slow.py", "import vllm_patches\nvllm_patches.apply_all()\ndef late(): return 1")
    registry.register(toy(wrap("late", "vllm.slow")))
    assert import_module("vllm.slow").late() == 2


def test_a_module_whose_import_failed_is_patched_on_the_next_try(registry, site):
    site.write("vllm/slow.py", "import vllm_patches\nvllm_patches.apply_all()\nraise OSError('no GPU')")
    registry.register(toy(wrap("late", "vllm.slow")))
    with pytest.raises(OSError, match="no GPU"):
        import_module("vllm.slow")
    site.write("vllm/slow.py", "def late(): return 1")
    assert import_module("vllm.slow").late() == 2


def test_wraps_compose_in_order_and_either_can_be_turned_off(registry, monkeypatch):
    original = first().double
    arm(registry, toy(name="inner"), toy(wrap(wrap=times_ten), name="outer"))
    assert first().double(1) == 30
    monkeypatch.setenv("VLLM_PATCHES_INNER", "0")
    registry.apply_all()
    assert first().double(1) == 20
    registry.revert_all()
    assert first().double is original


def test_reverting_under_a_strangers_wrapper_keeps_theirs_and_ends_ours(registry):
    arm(registry, toy())
    ours = first().double
    first().double = lambda x: ours(x) * 10
    registry.revert_all()
    assert first().double(1) == 20


@pytest.mark.parametrize(
    "targets",
    [
        (wrap(), replacement()),
        (replacement(), wrap()),
        (replacement(), replacement()),
        (Target("vllm.first", "TABLE", edit=add_row), replacement("TABLE", {})),
    ],
)
def test_a_conflict_names_both_patches_and_ends_when_one_is_turned_off(registry, monkeypatch, targets):
    arm(registry, toy(targets[0], name="early"), toy(targets[1], name="late"))
    first()
    assert states(registry) == ["applied", "failed"]
    assert f"late and early both change {targets[0]}" in reason(registry)
    monkeypatch.setenv("VLLM_PATCHES_EARLY", "0")
    assert [record.state for record in registry.apply_all()] == ["disabled", "applied"]
    assert first().TABLE == {}


def test_a_note_shows_in_the_status_and_a_later_one_replaces_it(registry):
    arm(registry, toy())
    first()
    registry.note("toy", "topic", "early")
    registry.note("toy", "topic", "late")
    assert reason(registry) == "late"


def test_a_wrapper_module_may_call_back_into_the_registry_as_it_loads(registry, site, log):
    site.write(
        "lazy.py", "import vllm_patches\nvllm_patches.apply_all()\nfrom tests.registry.toys import add_one"
    )
    arm(registry, toy(wrap(wrap="lazy:add_one")))
    assert first().double(1) == 3
    assert log == ["INFO toy: applied"]
    registry.revert_all()
    assert first().double(1) == 2
