"""Rules about the source itself: who imports what, and lists that must agree with each other."""

import ast
import graphlib
import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

from vllm_patches.spans.fallbacks import FallbackReason, IgnoredMarker
from vllm_patches.spans.feature_list import FEATURES, FOLDERS
from vllm_patches.spans.hooks import targets
from vllm_patches.spans.hooks.frontend import metrics

ROOT = Path(__file__).parents[2]
SPANS = ROOT / "vllm_patches" / "spans"


def nodes(file):
    return ast.walk(ast.parse(file.read_text()))


def imports(file):
    for node in nodes(file):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def module_of(file):
    return ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_of(file): file for file in (ROOT / "vllm_patches").rglob("*.py")}
# Each of the span cache's folders may import those before it.
LAYERS = ["settings", "fallbacks", "messages", "interfaces", "feature", "feature_list", "prompt", "planning"]
LAYERS += ["kv", "worker", "engine", "hooks", "models", "features"]
OUTSIDE_HOOKS = [
    file
    for folder in ("prompt", "planning", "kv", "worker", "engine")
    for file in (SPANS / folder).glob("*.py")
]


def our_imports(module):
    """Also those within functions and under TYPE_CHECKING."""
    names = (name if name in MODULES else name.rpartition(".")[0] for name in imports(MODULES[module]))
    return {name for name in names if name in MODULES} - {module}


def within_spans(module):
    return (
        module.removeprefix("vllm_patches.spans.").split(".")
        if module.startswith("vllm_patches.spans.")
        else []
    )


def test_no_imports_form_a_cycle():
    graph = {module: our_imports(module) for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_each_folder_imports_only_those_below_it_and_a_feature_only_those_that_it_needs():
    needs = {feature.name: {feature.name, *feature.needs} for feature in FEATURES}
    wrong = []
    for module in filter(within_spans, MODULES):
        importer = within_spans(module)
        for imported in filter(None, map(within_spans, our_imports(module))):
            if imported[0] in ("models", "features"):
                is_allowed = importer[0] in ("models", "features") and imported[1] in needs[importer[1]]
            else:
                is_allowed = LAYERS.index(imported[0]) <= LAYERS.index(importer[0])
            wrong += [] if is_allowed else [(module, ".".join(imported))]
    assert wrong == []


def test_every_folder_of_a_feature_is_listed():
    folders = {".".join(file.parts[-3:-1]) for file in SPANS.glob("[fm]*/*/__init__.py")}
    assert folders == set(FOLDERS)


def test_the_core_names_no_feature():
    """vLLM's own offloading is spoken of where its releases differ."""
    words = re.compile(r"audit|librar|offload|discover|\bsharing", re.IGNORECASE)
    files = [
        *(SPANS / "engine").glob("*.py"),
        *(SPANS / "hooks").glob("*/*.py"),
        SPANS / "hooks" / "targets.py",
    ]
    assert [(file.name, word) for file in files for word in words.findall(file.read_text())] == []


def test_only_hooks_and_features_import_vllm():
    assert len(OUTSIDE_HOOKS) > 20
    assert [
        (file.name, name) for file in OUTSIDE_HOOKS for name in imports(file) if name.split(".")[0] == "vllm"
    ] == []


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


@pytest.mark.parametrize(
    "target", [target for target in targets.ALL if target.wrap], ids=lambda target: target.attribute
)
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
    assert [name for name, *_ in metrics.ALL if f"`{name}`" not in page] == [], (
        "add these to docs/monitoring.md"
    )
