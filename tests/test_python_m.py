import os
import subprocess
import sys
from pathlib import Path

import pytest

MESSAGE = "VLLM_PATCHES_STRICT='maybe': expected 1/0, true/false, yes/no or on/off\n"


def python(folder, *arguments):
    variables = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1]), "VLLM_PATCHES_STRICT": "maybe"}
    return subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=variables, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    "arguments",
    [
        ["-m", "vllm_patches", "status"],
        ["-umvllm_patches"],
        ["-X", "utf8", "-m", "vllm_patches", "run", "true"],
    ],
)
def test_a_malformed_setting_is_one_line_as_from_the_console_script(tmp_path, arguments):
    done = python(tmp_path, *arguments)
    assert (done.returncode, done.stdout, done.stderr) == (2, "", f"vllm-patches: {MESSAGE}")


@pytest.mark.parametrize("arguments", [["-c", "import vllm_patches"], ["-m", "other", "-m", "vllm_patches"]])
def test_any_other_programs_import_still_raises(tmp_path, arguments):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/__init__.py").write_text("import vllm_patches")
    done = python(tmp_path, *arguments)
    assert done.returncode == 1
    assert done.stderr.endswith(f"SettingError: {MESSAGE}")
