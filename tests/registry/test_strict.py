from importlib import import_module

import pytest

from tests.registry.toys import arm, first, toy, wrap


@pytest.fixture
def strict(site, monkeypatch):
    monkeypatch.setenv("VLLM_PATCHES_STRICT", "1")


def start():
    return import_module("vllm.engine.arg_utils").EngineArgs().create_engine_config()


def test_a_broken_patch_does_not_stop_the_start_by_default(registry):
    arm(registry, toy(wrap("gone")))
    first()
    registry.enforce_strict()
    assert start() == "config"


@pytest.mark.parametrize(
    ("target", "state"), [(wrap("gone"), "unsupported"), (wrap(wrap="no_such_module:function"), "failed")]
)
def test_strict_mode_spares_the_import_and_stops_the_start(registry, strict, target, state):
    arm(registry, toy(target))
    assert first().double(1) == 2
    with pytest.raises(RuntimeError, match=f"VLLM_PATCHES_STRICT is on, and toy is {state}"):
        start()


def test_strict_mode_accepts_applied_pending_and_disabled_patches(registry, strict):
    pending = toy(wrap("negate", "vllm.second"), name="pending")
    arm(registry, toy(), pending, toy(wrap("gone"), name="off", default=False))
    assert first().double(1) == 3
    assert start() == "config"
