"""The table of families on the support page, held to what an engine decides for each model's config class."""

import re
from pathlib import Path
from unittest import mock

import pytest

from tests.spans.helpers import DEFAULTS, engine, scheduler_of

PAGE = Path(__file__).parents[2] / "docs" / "span-cache-support.md"


def rows():
    """From each model's name to its reason for stepping aside, which is None if it works."""
    table = PAGE.read_text().split("| Family | Models | Span cache |")[1].split("\n\n")[0]
    cells = re.findall(r"^\|[^|]*\| (.+) \| (?:Works|Steps aside \(`(\w+)`\)).* \|$", table, re.MULTILINE)
    assert len(cells) == table.count("\n") - 1, "a row says neither"
    return {name: reason or None for names, reason in cells for name in names.split(", ")}


@pytest.fixture(scope="module")
def configs(real_vllm):
    from tests.named_models import CONFIGS

    return CONFIGS


def test_the_table_has_the_models_that_are_tested(configs):
    assert sorted(rows()) == sorted(configs)


def reason_in_config(folder):
    from vllm.engine.arg_utils import EngineArgs

    from vllm_patches.spans.hooks import support

    with mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda function: function()):
        config = EngineArgs(folder, skip_tokenizer_init=True, **DEFAULTS).create_engine_config()
    return next((obstacle.reason.label for obstacle in support.in_config(config)), None)


def reason_of_engine(folder, env=None):
    with engine(folder, env, load_format="dummy", language_model_only=True) as llm:
        cache = scheduler_of(llm).span_cache
        assert cache.obstacle or cache.planner
        return cache.obstacle and cache.obstacle.label


@pytest.mark.parametrize(("name", "reason"), rows().items())
def test_each_model_does_what_its_row_says(configs, tmp_path, name, reason):
    configs[name]().save_pretrained(tmp_path)
    if reason == "mla":
        # The CPU platform cannot build their attention. The engine asks this before its self-check.
        assert reason_in_config(str(tmp_path)) == reason
    else:
        assert reason_of_engine(str(tmp_path)) == reason
    if f"{name} | Steps aside (`mamba`), unless" in PAGE.read_text() or name == "Qwen3-Next":
        assert reason_of_engine(str(tmp_path), {"VLLM_V1_SPANS_RECURRENT": "force"}) is None
