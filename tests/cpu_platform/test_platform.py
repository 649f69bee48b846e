"""The CPU platform's toggle, and its independence of the patches."""

import ast
import os
from pathlib import Path
from unittest import mock

import pytest

import _vllm_patches_plugin
import vllm_patches_cpu
from vllm_patches.core.settings import CPU_PLATFORM


def activate(value):
    with mock.patch.dict(os.environ, {CPU_PLATFORM.name: value}):
        return _vllm_patches_plugin.cpu_platform()


@pytest.mark.parametrize("value", ["1", "true", "YES", "On", ' "1" ', "'true'"])
def test_each_spelling_of_on_turns_it_on(value, monkeypatch):
    monkeypatch.setenv(CPU_PLATFORM.name, value)
    assert CPU_PLATFORM.read() is True
    assert activate(value) == "vllm_patches_cpu.platform.TorchCpuPlatform"


@pytest.mark.parametrize("value", ["", " ", '""', "0", "False", "no", "OFF"])
def test_turned_off_it_changes_no_variable(value, monkeypatch):
    monkeypatch.setenv(CPU_PLATFORM.name, value)
    before = dict(os.environ)
    assert CPU_PLATFORM.read() is False
    assert _vllm_patches_plugin.cpu_platform() is None
    assert dict(os.environ) == before


def test_a_malformed_toggle_is_an_error_that_says_what_it_accepts():
    with pytest.raises(ValueError, match="VLLM_PATCHES_CPU_PLATFORM='cpu': expected 1/0, true/false"):
        activate("cpu")


def test_no_module_imports_the_patches():
    imported = set()
    for file in Path(vllm_patches_cpu.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
    assert "vllm" in imported
    assert "vllm_patches" not in imported
