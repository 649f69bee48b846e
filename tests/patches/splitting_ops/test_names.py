"""Op names and lists of them, without vLLM."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_patches.core.settings import SettingError
from vllm_patches.patches.splitting_ops import EXTRA_OPS
from vllm_patches.patches.splitting_ops.names import complete, respell

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)


@pytest.mark.parametrize(
    ("name", "separator", "respelt"),
    [
        ("vllm.attention", "::", "vllm::attention"),
        ("vllm::attention.default", "::", "vllm::attention.default"),
        ("aten.add.Tensor", "::", "aten::add.Tensor"),
        ("aten::add.Tensor", ".", "aten.add.Tensor"),
        ("torch.ops.vendor.scan", "::", "vendor::scan"),
        ("<built-in function add>", "::", "<built-in function add>"),
    ],
)
def test_respelling_changes_only_the_separator(name, separator, respelt):
    assert respell(name, separator) == respelt


@seeded
@given(st.lists(st.from_regex(r"[ab](\.|::)[xy](\.out)?", fullmatch=True)), st.sampled_from([".", "::"]))
def test_completing_loses_nothing_repeats_nothing_and_is_idempotent(given_ops, separator):
    attention = [f"a{separator}x", f"vllm{separator}attention"]
    ops = complete(given_ops, ["b::y"], attention)
    assert sorted(ops) == sorted({respell(name, separator) for name in [*given_ops, "b::y", *attention]})
    assert complete(ops, ["b::y"], attention) == ops


def test_extra_ops_take_spaces_and_a_trailing_comma(monkeypatch):
    monkeypatch.setenv(EXTRA_OPS.name, "'a::x, b.y.out,'")
    assert EXTRA_OPS.read() == ("a::x", "b.y.out")


@pytest.mark.parametrize("text", ["scan", "a::x b::y", "a::x;b::y", "a:x"])
def test_a_malformed_extra_op_names_the_variable(monkeypatch, text):
    monkeypatch.setenv(EXTRA_OPS.name, text)
    with pytest.raises(SettingError, match=EXTRA_OPS.name):
        EXTRA_OPS.read()
