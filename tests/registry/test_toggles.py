import pytest

from tests.registry.toys import arm, first, reason, states, toy
from vllm_patches import Setting, Target
from vllm_patches.core.settings import integer

LIMIT = Setting("VLLM_PATCHES_TOY_LIMIT", integer(0), 0)


def limit_patch():
    target = Target("vllm.first", "LIMIT", replace=lambda old: LIMIT.read())
    return toy(target, settings=[LIMIT], default=lambda: LIMIT.read() > 0)


@pytest.mark.parametrize("text", ["1", "true", "YES", "On", " 1 ", '"true"', "'on'\r", "", '""'])
def test_words_for_on_and_empty_values_leave_a_default_patch_on(registry, monkeypatch, text):
    monkeypatch.setenv("VLLM_PATCHES_TOY", text)
    arm(registry, toy())
    assert first().double(1) == 3
    assert registry.asked_for("toy") == bool(text.strip('"'))


@pytest.mark.parametrize("text", ["0", "False", "no", "OFF", ' "0" '])
@pytest.mark.parametrize("variable", ["VLLM_PATCHES_TOY", "VLLM_PATCHES_ENABLED", "OLD_NAME"])
def test_words_for_off_disable_it_and_the_reason_names_a_switch(registry, monkeypatch, variable, text):
    monkeypatch.setenv(variable, text)
    arm(registry, toy(aliases=["OLD_NAME"]))
    assert first().double(1) == 2
    assert states(registry) == ["disabled"]
    assert variable.replace("OLD_NAME", "VLLM_PATCHES_TOY") in reason(registry)


def test_the_master_switch_beats_a_toggle(registry, monkeypatch):
    monkeypatch.setenv("VLLM_PATCHES_TOY", "1")
    monkeypatch.setenv("VLLM_PATCHES_ENABLED", "0")
    arm(registry, toy())
    assert first().double(1) == 2


def test_apply_all_reads_the_toggles_afresh(registry, monkeypatch):
    arm(registry, toy(default=False))
    results = [first().double(1)]
    for text in ("1", "1", "0"):
        monkeypatch.setenv("VLLM_PATCHES_TOY", text)
        registry.apply_all()
        results.append(first().double(1))
    assert results == [2, 3, 3, 2]


@pytest.mark.parametrize(("limit", "toggle", "warns"), [("5", "", True), ("0", "", False), ("5", "0", False)])
def test_a_setting_of_a_patch_that_was_left_off_draws_one_warning(
    registry, monkeypatch, log, limit, toggle, warns
):
    monkeypatch.setenv(LIMIT.name, limit)
    monkeypatch.setenv("VLLM_PATCHES_TOY", toggle)
    arm(registry, toy(settings=[LIMIT], default=False))
    registry.apply_all()
    line = f"WARNING toy: ignoring {LIMIT.name}, since it is off by default; set VLLM_PATCHES_TOY=1 to use it"
    assert log == [line] * warns


def test_a_setting_can_turn_a_patch_on_and_a_new_value_takes_effect(registry, monkeypatch):
    arm(registry, limit_patch())
    assert LIMIT.name in reason(registry)
    results = []
    for text in ("5", "7", "0"):
        monkeypatch.setenv(LIMIT.name, text)
        registry.apply_all()
        results.append((first().LIMIT, registry.asked_for("toy")))
    assert results == [(5, True), (7, True), (10, False)]


@pytest.mark.parametrize(
    ("variable", "text", "accepted"),
    [
        ("VLLM_PATCHES_TOY", "2", "1/0, true/false"),
        ("VLLM_PATCHES_STRICT", "enabled", "1/0, true/false"),
        ("VLLM_PATCHES_ENABLED", "tru", "1/0, true/false"),
        (LIMIT.name, "-1", "a whole number, 0 or more"),
        (LIMIT.name, "1.5", "a whole number, 0 or more"),
    ],
)
def test_a_malformed_value_names_its_variable_and_changes_nothing(
    registry, monkeypatch, variable, text, accepted
):
    monkeypatch.setenv(LIMIT.name, "5")
    arm(registry, toy(name="other"), limit_patch())
    monkeypatch.setenv("VLLM_PATCHES_OTHER", "0")
    monkeypatch.setenv(variable, text)
    with pytest.raises(ValueError, match=f"{variable}='{text}': expected {accepted}"):
        registry.apply_all()
    assert first().double(1) == 3


def test_a_toggle_and_its_alias_must_agree(registry, monkeypatch):
    monkeypatch.setenv("VLLM_PATCHES_TOY", "0")
    monkeypatch.setenv("OLD_NAME", "1")
    with pytest.raises(ValueError, match="VLLM_PATCHES_TOY and OLD_NAME"):
        arm(registry, toy(aliases=["OLD_NAME"]))


@pytest.mark.parametrize(("plugins", "warnings"), [("", 1), ("other", 1), ("other,vllm_patches", 0)])
def test_a_plugin_list_without_ours_gets_one_warning(registry, monkeypatch, log, plugins, warnings):
    monkeypatch.setenv("VLLM_PLUGINS", plugins)
    arm(registry)
    registry.apply_all()
    assert len([line for line in log if "VLLM_PLUGINS" in line]) == warnings
