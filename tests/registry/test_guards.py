import sys

import pytest

from tests.registry.toys import add_one, arm, first, reason, second, states, toy, wrap
from vllm_patches import NotNeeded, Patch, Target, Unsupported


def raising(error):
    def function(*args):
        raise error

    return function


@pytest.mark.parametrize(
    "version", ["0.35.0", "0.35.0+cpu", "0.35.0rc1", "0.35.0.post2", "0.35", "0.35.1+dev"]
)
def test_suffixes_of_a_release_do_not_matter(registry, site, version):
    site.set_version(version)
    arm(registry, toy(versions=">=0.35.0", tested="0.35.0"))
    assert first().double(1) == 3
    assert reason(registry) == ""


def test_a_release_out_of_range_is_unsupported_before_vllm_is_imported(registry, site):
    site.set_version("0.9.2")
    [record] = arm(registry, toy(versions=">=0.10"))
    assert "vllm" not in sys.modules
    assert record.state == "unsupported"
    assert "it needs vLLM >=0.10, and this is 0.9.2" in record.reason
    assert first().double(1) == 2


@pytest.mark.parametrize("version", ["0.1.dev1+gabc", "dev", "0.36.0.dev12", "0.99.0"])
@pytest.mark.parametrize(
    ("parameter", "result", "said"), [("x", 3, "signatures decided"), ("y", 2, "parameter y")]
)
def test_on_an_unknown_or_newer_release_the_signature_decides(
    registry, site, version, parameter, result, said
):
    site.set_version(version)
    arm(registry, toy(wrap(params=[parameter]), versions=">=0.30", tested="0.35.0"))
    assert first().double(1) == result
    assert said in reason(registry)


@pytest.mark.parametrize(
    ("parameters", "wrapper", "said"),
    [
        ("key, chunk", lambda original, chunk: 1, "takes chunk as parameter 2, and the wrapper as 1"),
        ("key, chunk", lambda original, chunk, *args: 1, "takes chunk as parameter 2"),
        ("chunk, key", lambda original, chunk: 1, "requires key, which the wrapper cannot take"),
        ("chunk, *, key", lambda original, *args: 1, "requires key"),
        ("chunk", lambda original, chunk, count: 1, "has no parameter for the wrapper's count"),
        ("chunk, key=None", lambda original, chunk: 1, ""),
        ("chunk, key", lambda original, chunk, other_name: 1, ""),
        ("chunk, *, key", lambda original, chunk, **kwargs: 1, ""),
        ("key, chunk", lambda original, *args, **kwargs: 1, ""),
    ],
)
def test_a_wrapper_that_the_originals_callers_could_not_call_is_unsupported(
    registry, site, parameters, wrapper, said
):
    site.write("vllm/second.py", f"def _free({parameters}): ...")
    arm(registry, toy(wrap("_free", "vllm.second", wrap=wrapper, params=["chunk"])))
    second()
    assert states(registry) == ["unsupported" if said else "applied"]
    assert said in reason(registry)


def test_the_version_comes_from_the_package_whatever_its_distribution_is_called(registry, site):
    site.set_version("0.20.0")
    site.write("vendor_vllm-7.0.dist-info/METADATA", "Name: vendor-vllm\nVersion: 7.0\n")
    arm(registry, toy(versions="==0.20.0"))
    assert first().double(1) == 3


def test_a_target_of_other_releases_is_skipped(registry):
    arm(registry, toy(wrap(), wrap("triple", versions="<0.30"), wrap("gone", versions="<0.30")))
    assert (first().double(1), first().triple(1)) == (3, 3)


def test_an_unknown_release_need_not_have_every_releases_targets(registry, site):
    site.set_version("0.1.dev1")
    arm(registry, toy(wrap(versions="<0.30"), wrap("gone", versions=">=0.30")))
    assert first().double(1) == 3


@pytest.mark.parametrize(
    "absent", [{"attribute": "gone"}, {"attribute": "Gone.x"}, {"module": "vllm.gone.too"}]
)
@pytest.mark.parametrize(("optional", "state"), [(True, "applied"), (False, "unsupported")])
def test_only_an_optional_target_may_be_absent(registry, absent, optional, state):
    arm(registry, toy(wrap(), wrap(**absent, optional=optional)))
    assert first().double(1) == (3 if optional else 2)
    assert states(registry) == [state]


@pytest.mark.parametrize(
    ("broken", "state", "said"),
    [
        ({"wrap": add_one, "params": ["y"]}, "unsupported", "vllm.second.negate has no parameter y"),
        ({"wrap": add_one, "check": raising(Unsupported("get a GPU"))}, "unsupported", "get a GPU"),
        ({"replace": raising(KeyError("oops"))}, "failed", "KeyError: 'oops'; set VLLM_PATCHES_TOY=0"),
        ({"wrap": "no_such_module:function"}, "failed", "ModuleNotFoundError"),
        ({"edit": lambda original: None}, "failed", "edit must return a function"),
    ],
)
def test_a_late_failure_undoes_the_rest_and_spares_other_patches_and_the_import(
    registry, broken, state, said
):
    other = toy(wrap("negate", "vllm.second"), name="other")
    arm(registry, toy(wrap(), Target("vllm.second", "negate", **broken)), other)
    assert first().double(1) == 3
    assert second().negate(1) == 0
    assert first().double(1) == 2
    assert states(registry) == [state, "applied"]
    assert said in registry.status()[0].reason


def test_an_undo_that_raises_does_not_stop_the_others(registry, log):
    stubborn = Target("vllm.first", "TABLE", edit=lambda table: raising(OSError("stuck")))
    arm(registry, toy(wrap(), stubborn, wrap("gone")))
    assert first().double(1) == 2
    assert any("could not be undone" in line for line in log)


def test_what_upstream_has_fixed_is_not_needed_in_whole_or_in_part(registry):
    fixed = wrap("triple", check=raising(NotNeeded("fixed upstream")))
    arm(registry, toy(fixed, name="whole"), toy(fixed, wrap()))
    assert (first().double(1), first().triple(1)) == (3, 3)
    assert states(registry) == ["not_needed", "applied"]
    assert reason(registry) == "not_needed: fixed upstream"


def test_without_vllm_it_steps_aside_and_is_tried_again_once_vllm_is_there(registry, log):
    sys.modules["vllm"] = None
    [record] = arm(registry, toy())
    assert record.state == "unsupported"
    assert "vllm is not installed" in record.reason
    assert log == []
    del sys.modules["vllm"]
    registry.apply_all()
    assert first().double(1) == 3


@pytest.mark.parametrize(("toggle", "level"), [("", "INFO"), ("1", "WARNING")])
def test_a_missing_dependency_is_one_line_and_loud_only_if_asked_for(
    registry, monkeypatch, log, toggle, level
):
    monkeypatch.setenv("VLLM_PATCHES_TOY", toggle)
    arm(registry, toy(requires=["no_such_dependency"]))
    registry.apply_all()
    assert [line.split(";")[0] for line in log] == [
        f"{level} toy: unsupported (no_such_dependency is not installed"
    ]


@pytest.mark.parametrize(
    ("declare", "said"),
    [
        (lambda: Target("vllm", "x"), "exactly one of"),
        (lambda: wrap(replace=abs), "exactly one of"),
        (lambda: wrap(params="x"), "params is a list"),
        (lambda: toy(name="My-Patch"), "lower-case"),
        (lambda: toy(requires="flashinfer"), "requires is a list"),
        (lambda: toy("vllm.first.double"), "targets is a list of Target"),
        (lambda: Patch(name="empty", purpose="", targets=[]), "no targets"),
    ],
)
def test_a_bad_declaration_is_a_clear_error(declare, said):
    with pytest.raises(ValueError, match=said):
        declare()
