import os
import venv

import pytest

MODULES = "import sys; print(*sorted(sys.modules))"


@pytest.fixture
def hook(without_vllm):
    return without_vllm.run("vllm-patches", "hook-path").stdout.removesuffix("\n")


def test_command_substitution_sees_only_the_programs_output(without_vllm):
    script = """x=$(python -c 'print(1)'); printf '[%s]' "$x" """
    done = without_vllm.run("vllm-patches", "run", "--", "sh", "-c", script)
    assert (done.stdout, done.stderr) == ("[1]", "")


def test_a_python_that_only_looks_for_vllm_imports_nothing_for_the_hook(hook, installed):
    code = f"import importlib.util; assert importlib.util.find_spec('vllm').origin; {MODULES}"
    plain = set(installed.run("python", "-c", code).stdout.split())
    hooked = set(installed.run("python", "-c", code, PYTHONPATH=hook).stdout.split())
    assert hooked == plain | {"sitecustomize"}


@pytest.fixture
def toy_vllm(tmp_path):
    """The hook is the same for any vLLM, and this one imports at once."""
    (tmp_path / "vllm/engine").mkdir(parents=True)
    (tmp_path / "vllm/__init__.py").write_text("__version__ = '0.9.0'")
    (tmp_path / "vllm/engine/__init__.py").touch()
    (tmp_path / "vllm/engine/arg_utils.py").write_text(
        "class EngineArgs:\n def create_engine_config(_): pass"
    )
    return tmp_path


@pytest.mark.parametrize("ending", ["", "import no_such_module"])
def test_another_sitecustomize_runs_once_and_so_does_ours_even_if_theirs_fails(
    without_vllm, toy_vllm, ending
):
    (toy_vllm / "sitecustomize.py").write_text(
        f"import sys; sys.runs = getattr(sys, 'runs', 0) + 1\n{ending}"
    )
    code = "import sys, vllm; print(sys.runs, 'vllm_patches' in sys.modules, type(vllm.__loader__).__name__)"
    launcher = ("vllm-patches", "run", "--")
    done = without_vllm.run(*launcher, *launcher, "python", "-c", code, PYTHONPATH=str(toy_vllm))
    assert done.stdout == "1 True SourceFileLoader\n"
    assert ("no_such_module" in done.stderr) == bool(ending)


def test_strict_mode_under_the_hook_stops_vllms_start_and_no_other_python(without_vllm, hook, toy_vllm):
    variables = {"PYTHONPATH": f"{hook}{os.pathsep}{toy_vllm}", "VLLM_PATCHES_STRICT": "1"}
    code = "import vllm.engine.arg_utils as a; print('imported'); a.EngineArgs().create_engine_config()"
    done = without_vllm.run("python", "-c", code, check=False, **variables)
    assert (done.returncode, done.stdout) == (1, "imported\n")
    assert "VLLM_PATCHES_STRICT is on, and splitting_ops is unsupported" in done.stderr
    assert without_vllm.run("python", "-c", "print(1)", **variables).stdout == "1\n"


@pytest.mark.parametrize(("strict", "status"), [("0", 0), ("1", 1)])
def test_a_python_without_the_package_says_that_vllm_is_unpatched(
    without_vllm, hook, toy_vllm, strict, status
):
    venv.create(toy_vllm / "other", symlinks=True)
    variables = {"PYTHONPATH": f"{hook}{os.pathsep}{toy_vllm}", "VLLM_PATCHES_STRICT": strict}
    done = without_vllm.run(toy_vllm / "other/bin/python", "-c", "import vllm", check=False, **variables)
    assert done.returncode == status
    assert "has no module vllm_patches, so vLLM runs unpatched" in done.stderr
