"""Rules about the source itself: who imports what, and lists that must agree with each other."""

import ast
import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

from vllm_patches.spans.fallbacks import FallbackReason, IgnoredMarker
from vllm_patches.spans.vllm_hooks import metrics, targets

ROOT = Path(__file__).parents[2]
SPANS = ROOT / "vllm_patches" / "spans"
OUTSIDE_HOOKS = [file for file in SPANS.rglob("*.py") if "vllm_hooks" not in file.parts]


def nodes(file):
    return ast.walk(ast.parse(file.read_text()))


def imports(file):
    for node in nodes(file):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_only_the_hooks_import_vllm_and_nothing_else_imports_the_hooks():
    assert len(OUTSIDE_HOOKS) > 20
    found = [(file.name, name) for file in OUTSIDE_HOOKS for name in imports(file)]
    assert [pair for pair in found if pair[1].split(".")[0] == "vllm" or "vllm_hooks" in pair[1]] == []


def test_planning_imports_neither_vllm_nor_torch():
    files = list((SPANS / "planning").glob("[a-z]*.py"))
    assert [name for file in files for name in imports(file) if name.split(".")[0] in ("vllm", "torch")] == []
    # Nor through another module.
    modules = ", ".join(f"vllm_patches.spans.planning.{file.stem}" for file in files)
    code = f"import sys, {modules}; print(*{{'vllm', 'torch'}} & set(sys.modules), end='')"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == ""


def test_outside_the_hooks_any_stands_only_for_the_values_of_a_dictionary_with_text_keys():
    def loose(file):
        return re.findall(r".*\bAny\b.*", re.sub(r"\[str, Any\]|from typing import .*", "", file.read_text()))

    assert [line for file in OUTSIDE_HOOKS for line in loose(file) if re.search(r"[:>\[,|] ?Any", line)] == []


@pytest.mark.parametrize("target", targets.ALL, ids=lambda target: target.attribute)
def test_a_target_lists_the_parameters_that_its_wrapper_uses(target):
    wrapper = pkgutil.resolve_name(target.wrap)
    positional = [
        name
        for name, parameter in inspect.signature(wrapper).parameters.items()
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and name not in ("original", "self", "cls")
    ]
    by_keyword = re.findall(r'kwargs\["(\w+)"\] =', inspect.getsource(wrapper))
    assert sorted(target.params) == sorted(positional + by_keyword)


@pytest.mark.parametrize(
    ("reasons", "name"), [(FallbackReason, "span-cache-support.md"), (IgnoredMarker, "marking-spans.md")]
)
def test_the_docs_give_every_reason_with_its_description(reasons, name):
    page = re.split(r"\| `?[Rr]eason`? \|", (ROOT / "docs" / name).read_text(), maxsplit=1)[1]
    rows = dict(re.findall(r"^\| `(\w+)` \| (.+) \|$", page, re.MULTILINE))
    assert rows == {reason.label: reason.description for reason in reasons}


def test_the_docs_name_every_counter():
    page = (ROOT / "docs" / "monitoring.md").read_text()
    assert [
        name for name in (*metrics.COUNTERS, *metrics.COUNTERS_BY_REASON) if f"`{name}`" not in page
    ] == []
