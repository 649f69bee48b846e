"""Under a launcher that, like `opentelemetry-instrument`, hides our `sitecustomize` behind its own."""

import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCES = {
    "launcher.py": """
import os, sys
os.environ["PYTHONPATH"] = os.path.abspath("theirs") + os.pathsep + os.environ["PYTHONPATH"]
os.execv(sys.argv[1], sys.argv[1:])
""",
    "theirs/sitecustomize.py": "import sys; sys.instrumented = True",
    # The hook is the same for any vLLM, and this one imports at once.
    "site/vllm/__init__.py": "__version__ = '0.35.0'",
    "site/vllm/config/__init__.py": "",
    "site/vllm/compilation/__init__.py": "",
    "site/vllm/compilation/breakable_cudagraph.py": "",
    "site/vllm/config/compilation.py": "class CompilationConfig:\n def set_splitting_ops_for_v1(_): pass",
}
REPORT = """
import multiprocessing, sys

def report():
    import vllm.config.compilation
    wrapped = hasattr(vllm.config.compilation.CompilationConfig.set_splitting_ops_for_v1, "__wrapped__")
    print(sys.instrumented, vllm.__version__, wrapped, flush=True)

if __name__ == "__main__":
    {first}
    report()
    child = multiprocessing.get_context("spawn").Process(target=report)
    child.start()
    child.join()
"""


@pytest.fixture
def launch(tmp_path):
    def run(program, python=sys.executable):
        for name, source in {**SOURCES, "app.py": program}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(source)
        variables = {name: value for name, value in os.environ.items() if not name.startswith("VLLM_")}
        variables["PYTHONPATH"] = os.pathsep.join(map(str, [tmp_path / "site", ROOT]))
        command = [sys.executable, "-m", "vllm_patches", "run", "--", python, tmp_path / "launcher.py"]
        command += [python, tmp_path / "app.py"]
        return subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)

    return run


@pytest.mark.parametrize("first", ["pass", "import vllm_patches"])
def test_both_the_launcher_and_the_patches_work_in_the_program_and_in_one_that_it_spawns(launch, first):
    done = launch(REPORT.format(first=first))
    assert done.stdout == "True 0.35.0 True\n" * 2, done.stderr


def test_a_program_that_does_not_import_vllm_is_left_alone(launch):
    done = launch("import sys; print([name for name in sys.modules if name.startswith('vllm')])")
    assert done.stdout == "[]\n"


def test_a_python_without_the_packages_dependencies_gets_vllm_and_a_warning(launch, tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    done = launch("import vllm; print(vllm.__version__)", tmp_path / "other/bin/python")
    assert done.stdout == "0.35.0\n"
    assert "so vLLM runs unpatched" in done.stderr
