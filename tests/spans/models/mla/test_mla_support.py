"""Which kinds of MLA are spliced, and which of vLLM's GPU backends get a limit on runs."""

import pkgutil
from types import SimpleNamespace

import pytest

from vllm_patches.spans.models.mla import layers as mla
from vllm_patches.spans.models.mla import listener

pytestmark = pytest.mark.usefixtures("real_vllm")


def config_of(model_type, cache_dtype="auto", use_mla=True):
    import transformers

    model = SimpleNamespace(use_mla=use_mla, hf_text_config=transformers.AutoConfig.for_model(model_type))
    return SimpleNamespace(model_config=model, cache_config=SimpleNamespace(cache_dtype=cache_dtype))


@pytest.mark.parametrize("model_type", ["deepseek_v2", "deepseek_v3", "glm4_moe_lite"])
@pytest.mark.parametrize("cache_dtype", ["auto", "fp8"])
def test_dense_mla_is_no_obstacle(model_type, cache_dtype):
    assert listener.why_not_spliced(config_of(model_type, cache_dtype)) == ""


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("deepseek_v32",), "sparse"),
        (("deepseek_v32", "fp8_ds_mla"), "sparse"),
        (("glm_moe_dsa",), "sparse"),
        (("deepseek_v4",), "compresses"),
        (("deepseek_v3", "fp8_ds_mla"), "packed cache (fp8_ds_mla)"),
        (("minicpm3", "auto", False), "plain attention"),
    ],
    ids=str,
)
def test_other_kinds_are_named(arguments, words):
    assert words in listener.why_not_spliced(config_of(*arguments))


@pytest.mark.parametrize(
    ("builder", "expands"),
    [
        ("flashattn_mla:FlashAttnMLAMetadataBuilder", False),
        ("flashmla:FlashMLAMetadataBuilder", True),
        ("triton_mla:TritonMLAMetadataBuilder", True),
    ],
)
def test_only_flash_attention_reads_the_latents_for_short_rows_of_any_length(builder, expands, monkeypatch):
    from vllm.v1.attention.backends import fa_utils

    # The module imports these kernels, which only a GPU's build has.
    for name in ("flash_attn_varlen_func", "get_scheduler_metadata"):
        monkeypatch.setattr(fa_utils, name, None, raising=False)
    assert mla.expands_contexts(pkgutil.resolve_name(f"vllm.v1.attention.backends.mla.{builder}")) == expands
