import configparser
import json
from importlib.metadata import version

import pytest

from tests.install.environment import ROOT, SIZE

SMALL_PATCHES = ("workspace_buffer", "splitting_ops", "device_sync")


def test_status_imports_the_targets_and_its_json_is_all_that_stdout_holds(installed):
    done = installed.run("vllm-patches", "status", "--json", VLLM_LOGGING_LEVEL="DEBUG", **{SIZE: "1GiB"})
    report = json.loads(done.stdout)
    patches = {patch["name"]: patch for patch in report["patches"]}
    assert list(report) == ["vllm", "patches"]
    assert report["vllm"] == version("vllm")
    assert [patches[name]["state"] for name in SMALL_PATCHES] == ["applied"] * 3
    assert list(patches["workspace_buffer"]) == ["name", "state", "reason"]
    assert "vision encoder: 1GiB" in patches["workspace_buffer"]["reason"]


def test_without_vllm_the_import_is_silent_and_the_status_says_why(without_vllm):
    assert without_vllm.run("python", "-c", "import vllm_patches").stderr == ""
    table = without_vllm.run("vllm-patches", "status").stdout
    assert table == without_vllm.run("python", "-m", "vllm_patches", "status").stdout
    assert table.startswith("vLLM: not found\n")
    [row] = [line for line in table.splitlines() if line.startswith("splitting_ops")]
    assert row.split(None, 3)[:3] == ["splitting_ops", "unsupported", "VLLM_PATCHES_SPLITTING_OPS"]
    assert "vllm is not installed; install it" in row


@pytest.mark.parametrize(
    "variables", [{"VLLM_PATCHES_DEVICE_SYNC": "1"}, {SIZE: "1GiB"}, {"VLLM_PATCHES_STRICT": "1"}]
)
def test_status_exits_with_1_if_a_patch_that_was_asked_for_cannot_apply(without_vllm, variables):
    done = without_vllm.run("vllm-patches", "status", "--json", check=False, **variables)
    assert done.returncode == 1
    assert json.loads(done.stdout)["vllm"] is None


def test_status_survives_a_vllm_that_writes_to_stdout_and_cannot_be_imported(without_vllm, tmp_path):
    (tmp_path / "vllm/config").mkdir(parents=True)
    (tmp_path / "vllm/__init__.py").write_text(
        "import os; print('banner'); os.write(1, b'from C'); raise ImportError('libcudart.so: not found')"
    )
    for name in ("__init__", "compilation"):
        (tmp_path / f"vllm/config/{name}.py").touch()
    report = json.loads(without_vllm.run("vllm-patches", "status", "--json", PYTHONPATH=str(tmp_path)).stdout)
    [record] = [patch for patch in report["patches"] if patch["name"] == "splitting_ops"]
    assert record["state"] == "unsupported"
    assert "libcudart.so: not found" in record["reason"]


def test_a_malformed_setting_is_one_line(without_vllm):
    done = without_vllm.run("vllm-patches", "status", check=False, VLLM_PATCHES_STRICT="maybe")
    assert (done.returncode, done.stdout) == (2, "")
    assert (
        done.stderr
        == "vllm-patches: VLLM_PATCHES_STRICT='maybe': expected 1/0, true/false, yes/no or on/off\n"
    )


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["run", "--", "sh", "-c", 'echo "$@" >&2; exit 7', "sh", "--", "--json"], 7, "-- --json"),
        (["run", "sh", "-c", "echo no dashes >&2"], 0, "no dashes"),
        (["run", "--", "sh", "-c", "(yes; echo ended by $? >&2) | true"], 0, "ended by 141"),
        (["run", "--"], 2, "give a command"),
        (["run", "--", "no-such-command"], 127, "cannot run no-such-command"),
        ([], 2, "usage: vllm-patches"),
    ],
)
def test_run_hands_over_arguments_and_exit_status_or_says_what_is_wrong(
    without_vllm, arguments, status, said
):
    done = without_vllm.run("vllm-patches", *arguments, check=False)
    assert done.returncode == status
    assert said in done.stderr


def test_version_is_the_packages(without_vllm):
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    printed = without_vllm.run("vllm-patches", "--version").stdout
    assert printed == f"vllm-patches {setup['metadata']['version']}\n"


def test_the_import_loads_no_command_and_the_other_commands_do_not_load_doctors_http(without_vllm):
    code = "import sys, vllm_patches; print('vllm_patches.cli' in sys.modules); "
    code += "from vllm_patches.cli import main; main(['hook-path']); print('urllib.request' in sys.modules)"
    assert without_vllm.run("python", "-c", code).stdout.splitlines()[::2] == ["False", "False"]
