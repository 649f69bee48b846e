"""LoRA adapters have sources of their own, and new ones when they are retrained."""

import json

import pytest

from tests.spans.helpers import Case, doc, engine, text

FIRST = Case.of(text(0, 5), doc(0, 40), doc(3, 49), text(0, 4))
SECOND = Case.of(text(3, 8), doc(0, 40), doc(4, 52), text(3, 4))
# Its first two blocks are exact, so vLLM's own prefix cache has them.
LONG_START = Case.of(text(7, 40), doc(0, 40), text(3, 4))


@pytest.fixture(scope="module")
def llm(tiny):
    with engine(tiny("qwen3"), enable_lora=True, max_lora_rank=8) as started:
        yield started


def train(model, folder, seed):
    """Writes an adapter, and returns the reference for the model with it."""
    import torch
    from safetensors.torch import save_file

    from tests.spans.reference import Reference

    reference, weights = Reference(model, [1]), {}
    torch.manual_seed(seed)
    for number, layer in enumerate(reference.model.model.layers):
        down, up = 0.2 * torch.randn(8, 128), 0.2 * torch.randn(64, 8)
        layer.self_attn.v_proj.weight.data += up @ down
        name = f"base_model.model.model.layers.{number}.self_attn.v_proj"
        weights |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}
    save_file(weights, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(
        json.dumps({"r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]})
    )
    return reference


def test_promise_3_a_lora_adapter_has_sources_of_its_own(tiny, llm, tmp_path):
    from vllm.lora.request import LoRARequest

    reference, adapter = train(tiny("qwen3"), tmp_path, 0), LoRARequest("adapter", 1, str(tmp_path))
    base = FIRST.run(llm, 4)
    cold, warm = FIRST.run(llm, 4, lora=adapter), SECOND.run(llm, 4, lora=adapter)
    assert (cold.num_cached_tokens, warm.num_cached_tokens) == (0, 36)
    assert reference.error(base, FIRST.spans, 4) > 0.1, "the adapter changes nothing"
    assert reference.error(cold, FIRST.spans, 4) < 1e-3
    assert reference.error(warm, SECOND.spans, 4) < 1e-3


@pytest.mark.parametrize(
    ("way", "old_id", "new_id"),
    [("in place", 2, 2), ("by a request", 3, 3), ("removed", 4, 4), ("new id", 5, 6)],
)
def test_an_adapter_retrained_under_its_old_name_and_folder(tiny, llm, tmp_path, way, old_id, new_id):
    from vllm.lora.request import LoRARequest

    train(tiny("qwen3"), tmp_path, 1)
    LONG_START.run(llm, 4, lora=LoRARequest(way, old_id, str(tmp_path)))
    reference = train(tiny("qwen3"), tmp_path, 2)
    reloading = LoRARequest(way, new_id, str(tmp_path), load_inplace=True)
    if way == "in place":
        llm.llm_engine.add_lora(reloading)
    elif way == "by a request":
        FIRST.run(llm, marked=False, lora=reloading)
    elif way == "removed":
        llm.llm_engine.remove_lora(old_id)
    adapter = LoRARequest(way, new_id, str(tmp_path))
    assert reference.error(LONG_START.run(llm, 4, lora=adapter), LONG_START.spans, 4) < 1e-3
    assert SECOND.run(llm, 4, lora=adapter).num_cached_tokens == 36, "the new weights' spans are not reused"
