"""Runs a program that compiles kernels, in a process of its own."""

import json
import os
import subprocess
import sys


def compile_cases(module, cases, folder):
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(folder)}
    command = [sys.executable, "-m", module, *cases]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)
