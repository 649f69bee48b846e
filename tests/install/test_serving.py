"""The README's commands as a user runs them: install, `vllm serve`, and `doctor`, which needs no vLLM."""

import json
from importlib.metadata import version

import pytest

from tests.install.environment import Environment

CHECKS = ["reuse", "gap policy", "warm = cold", "full gap = exact", "spliced KV"]


@pytest.mark.parametrize(("kind", "chat_template"), [("wheel", True), ("git", False)])
def test_the_readmes_command_reuses_documents_and_doctor_passes(
    tmp_path, libraries, clone, wheel, without_vllm, kind, chat_template
):
    from tests import tiny_models

    environment = Environment(tmp_path, libraries)
    environment.pip("install", wheel if kind == "wheel" else f"git+{clone.as_uri()}")
    environment.use("with_vllm")
    model = tiny_models.build("qwen3", tmp_path / "model", chat=True)
    if not chat_template:
        (tmp_path / "model/chat_template.jinja").unlink()
    with environment.serve(model, VLLM_PATCHES_SPAN_CACHE="1") as url:
        report = json.loads(without_vllm.run("vllm-patches", "doctor", "--url", url, "--json").stdout)
    checks = {check["name"]: check for check in report["checks"]}
    assert (report["ok"], report["vllm"], report["model"]) == (True, version("vllm"), model)
    assert [checks[name]["state"] for name in CHECKS] == ["pass"] * len(CHECKS)
    assert checks["reuse"]["figures"] == {"reused_tokens": 936, "moved_tokens": 936}
    assert checks["chat"]["state"] == ("pass" if chat_template else "skip")
