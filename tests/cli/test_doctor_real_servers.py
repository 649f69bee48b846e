"""Real servers that are unusual, or on which spans do not work. See also tests/install/test_serving.py."""

from tests.spans.server import serve
from vllm_patches.spans.fallbacks import FallbackReason

SMALL = ["--max-model-len=256", "--num-gpu-blocks-override=64", "--max-num-seqs=8"]


def test_a_stock_server_fails_and_is_told_how_to_turn_the_span_cache_on(doctor, tmp_path):
    from tests import tiny_models

    # It has a key and no tokenizer as well, so that real vLLM's answers to those are tested too.
    model = tiny_models.build("qwen3", tmp_path / "model")
    arguments = [*SMALL, "--api-key=sk-secret", "--skip-tokenizer-init"]
    with serve(model, tmp_path / "log", *arguments, VLLM_V1_SPANS_ENABLED="0") as server:
        without_key, failure = doctor(server.url), doctor(server.url, "--api-key=sk-secret").only_failure()
    assert "wants a key" in without_key.only_failure()["detail"]
    assert "The span cache is not on" in failure["detail"]
    assert "VLLM_PATCHES_SPAN_CACHE=1 vllm serve" in failure["remedy"]


def test_gpt2_fails_for_its_learned_positions(doctor, tmp_path):
    with serve("openai-community/gpt2", tmp_path / "log", *SMALL) as server:
        failure = doctor(server.url).only_failure()
    assert f"`self_check`: {FallbackReason.SELF_CHECK.description}" in failure["detail"]


def test_a_hybrid_model_passes_without_the_check_that_cannot_judge_it(doctor, tmp_path):
    from tests import tiny_models

    model = tiny_models.build("lfm2", tmp_path / "model", chat=True)
    with serve(model, tmp_path / "log", "--max-model-len=4096", VLLM_V1_SPANS_RECURRENT="force") as server:
        outcome = doctor(server.url)
    assert outcome.status == 0
    assert [outcome.states[name] for name in ("reuse", "chat", "spliced KV")] == ["pass", "pass", "skip"]
