from importlib import import_module

import pytest

import vllm_patches
from tests.registry.toys import first, reason, states, toy, wrap

DECLARATION = "from tests.registry.toys import toy\nPATCH = toy()\n"
# What `import vllm_patches` does, where it is the first import of the package.
IMPORT = "import vllm_patches\nvllm_patches.apply_all()\n"


def test_register_arms_a_patch_at_once_and_twice_does_no_harm(registry):
    vllm_patches.apply_all()
    patch = toy()
    assert vllm_patches.register(patch) is vllm_patches.register(patch) is patch
    assert first().double(1) == 3
    vllm_patches.revert_all()
    assert first().double(1) == 2


@pytest.mark.parametrize(
    ("patch", "error", "said"),
    [
        (toy(wrap("triple")), ValueError, "already registered as 'toy'"),
        (toy(name="strict"), ValueError, "reserved"),
        (wrap(), TypeError, "takes a Patch"),
    ],
)
def test_register_refuses_what_it_cannot_take(registry, patch, error, said):
    vllm_patches.register(toy())
    with pytest.raises(error, match=said):
        vllm_patches.register(patch)


@pytest.mark.parametrize("ending", ["", "import vllm_patches\nvllm_patches.register(PATCH)"])
def test_an_entry_point_brings_a_patch_in_once(registry, site, ending):
    site.write("theirs.py", DECLARATION + ending)
    site.advertise(toy="theirs:PATCH")
    registry.apply_all()
    assert first().double(1) == 3
    assert states(registry) == ["applied"]


@pytest.mark.parametrize("imported_first", ["theirs/__init__.py", "theirs/patch.py"])
def test_a_patch_module_that_imports_us_first_is_loaded_as_it_finishes(
    registry, site, monkeypatch, log, imported_first
):
    sources = {"theirs/__init__.py": "", "theirs/patch.py": DECLARATION}
    for name, source in sources.items():
        site.write(name, IMPORT + source if name == imported_first else source)
    site.advertise(toy="theirs.patch:PATCH")
    monkeypatch.setenv("VLLM_PATCHES_TOY", "1")
    import_module("theirs.patch")
    assert first().double(1) == 3
    assert log == ["INFO toy: applied"]


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("def broken(:", "SyntaxError"),
        ("import no_such_dependency", "ModuleNotFoundError"),
        ("raise SystemExit(3)", "SystemExit"),
        ("", "AttributeError"),
        ("PATCH = 'a patch'", "not a Patch"),
        (DECLARATION.replace("toy()", "toy(default=False)"), "already registered"),
        (DECLARATION.replace("toy()", "toy(name='theirs', default=lambda: 1 / 0)"), "ZeroDivisionError"),
    ],
)
def test_a_broken_patch_module_fails_alone_and_can_be_turned_off(
    registry, site, monkeypatch, log, source, said
):
    site.write("theirs.py", source)
    site.advertise(theirs="theirs:PATCH")
    registry.register(toy())
    registry.apply_all()
    registry.apply_all()
    assert first().double(1) == 3
    assert states(registry) == ["applied", "failed"]
    assert said in reason(registry)
    assert "set VLLM_PATCHES_THEIRS=0" in reason(registry)
    assert [line.split(" (")[0] for line in log] == ["WARNING theirs: failed", "INFO toy: applied"]

    monkeypatch.setenv("VLLM_PATCHES_STRICT", "1")
    with pytest.raises(RuntimeError, match="theirs is failed"):
        registry.enforce_strict()
    monkeypatch.setenv("VLLM_PATCHES_THEIRS", "0")
    registry.apply_all()
    registry.enforce_strict()
    assert states(registry) == ["applied", "disabled"]
