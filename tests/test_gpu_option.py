"""`pytest --gpu`, as far as it can be tried with no GPU."""

import os
import re
import subprocess
import sys

from tests import gpu


def run_pytest(config, *arguments):
    command = [sys.executable, "-m", "pytest", "--gpu", "-q", "-p", "no:cacheprovider", *arguments]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    return subprocess.run(command, cwd=config.rootpath, env=env, capture_output=True, text=True, check=False)


def test_without_a_gpu_it_says_so_and_fails(pytestconfig):
    done = run_pytest(pytestconfig)
    assert done.returncode != 0
    assert "no GPU" in done.stderr


def test_every_file_that_it_names_is_collected_and_every_test_that_it_leaves_out_exists(pytestconfig):
    done = run_pytest(pytestconfig, "--collect-only")
    assert done.returncode == 0, done.stdout
    assert set(re.findall(r"(\w+\.py)::", done.stdout)) == gpu.FILES
    assert gpu.LEFT_OUT.keys() <= set(re.findall(r"::(\w+)", done.stdout))
