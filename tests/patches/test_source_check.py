"""The check behind the compatibility table, on the source of the installed release."""

import importlib.util
from importlib.metadata import version
from pathlib import Path

import pytest

from tools.compatibility import check, missing_attributes
from tools.source_tree import SourceTree
from vllm_patches import Patch, Target
from vllm_patches.patches import BUILT_IN


def installed_source():
    return SourceTree(Path(importlib.util.find_spec("vllm").origin).parents[1])


def fit_of(patch):
    return check(patch, version("vllm"), installed_source())


def test_the_check_names_an_attribute_that_a_class_has_lost():
    class Expected:
        requests: dict
        renamed_since: int

        def add_request(self): ...

    scheduler = "vllm.v1.core.sched.scheduler:Scheduler"
    found = missing_attributes({Expected: scheduler}, installed_source())
    assert found == [f"{scheduler} has no attribute renamed_since"]


def test_the_check_reads_the_parameters_of_private_methods_and_of_wrapped_ones(tmp_path):
    class Expected:
        def _free_chunk(self, chunk): ...

    def wrapper(original, tier, chunk): ...

    (tmp_path / "tiers.py").write_text("class Tier:\n    def _free_chunk(self, key, chunk): ...")
    assert missing_attributes({Expected: "tiers:Tier"}, SourceTree(tmp_path)) == [
        "tiers:Tier has no method _free_chunk(chunk), which has become (key, chunk)"
    ]
    target = Target("tiers", "Tier._free_chunk", wrap=wrapper, params=["chunk"])
    fit = check(Patch(name="toy", purpose="A toy.", targets=[target]), "0.36.0", SourceTree(tmp_path))
    assert fit.problems == [f"{target} takes chunk as parameter 3, and the wrapper as 2"]


@pytest.mark.parametrize("patch", BUILT_IN, ids=lambda patch: patch.name)
def test_every_declared_target_is_in_the_source(patch):
    assert fit_of(patch).problems == []


@pytest.mark.parametrize(
    ("module", "attribute", "options", "verdict"),
    [
        ("vllm.config", "CompilationConfig.set_splitting_ops_for_v1", {}, "yes (1)"),
        (
            "vllm.engine.arg_utils",
            "AsyncEngineArgs.create_engine_config",
            {"params": ["usage_context"]},
            "yes (1)",
        ),
        ("vllm.engine.arg_utils", "AsyncEngineArgs.__init__", {"params": ["model"]}, "yes (1)"),
        ("vllm.engine.arg_utils", "EngineArgs.create_engine_config", {"params": ["gone"]}, "**broken**"),
        ("vllm.v1.attention.backends.flashinfer", "WORKSPACE_BUFFER_SIZE", {}, "**broken**"),
        ("vllm.gone", "name", {"optional": True, "versions": ">=0.10"}, "**broken**"),
        ("vllm.gone", "name", {"optional": True}, "no"),
        ("vllm.gone", "name", {"versions": "<0.10"}, "no"),
    ],
)
def test_the_check_tells_a_target_that_is_there_from_one_that_is_not(module, attribute, options, verdict):
    patch = Patch(name="toy", purpose="A toy.", targets=[Target(module, attribute, wrap=print, **options)])
    assert str(fit_of(patch)) == verdict
