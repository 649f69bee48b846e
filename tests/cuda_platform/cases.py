"""The configurations, each named by the features that it combines, and the models' `config.json` files."""

import itertools
import json

NUM_DRAFTS = 3
METHODS = ("plain", "ngram", "suffix", "draft_model", "eagle", "eagle3", "mtp")
FEATURES = {
    "16_seqs": {"max_num_seqs": 16},
    "100_seqs": {"max_num_seqs": 100},
    "256_seqs": {"max_num_seqs": 256},
    "8_active": {"max_num_seqs": 16, "max_num_active_seqs": 8},
    # Too few for all the spare rows.
    "few_tokens": {"max_num_seqs": 100, "max_num_batched_tokens": 128},
    # With LoRA, vLLM demands room in one step for the drafts of every row.
    "just_enough_tokens": {"max_num_batched_tokens": 128},
    "fp8": {"kv_cache_dtype": "fp8"},
    "per_head": {},
    "tp2": {"tensor_parallel_size": 2},
    "pp2": {"pipeline_parallel_size": 2},
    "dp2": {"data_parallel_size": 2},
    "offload": {"kv_offloading_size": 1},
    "share": {},
    "lora": {"enable_lora": True},
    "listed_graphs": {"compilation_config": {"cudagraph_capture_sizes": [4, 8, 64]}},
    "decode_graphs": {"compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY"}},
    "no_decode_graphs": {"compilation_config": {"max_cudagraph_capture_size": 2}},
}
_WITH_EVERY_METHOD = (
    "",
    "+16_seqs",
    "+few_tokens",
    "+fp8+share+tp2",
    "+per_head+offload+256_seqs",
    "+pp2+offload+100_seqs",
    "+dp2+fp8+16_seqs+offload+share",
)
NAMES = (
    *map("".join, itertools.product(METHODS, _WITH_EVERY_METHOD)),
    "plain+share",
    "plain+per_head+share",
    "plain+per_head+share+fp8+tp2",
    "ngram+per_head+share+16_seqs",
    "plain+tp2+pp2+dp2+share+offload",
    "eagle3+8_active",
    "eagle3+lora+16_seqs",
    "ngram+lora+16_seqs+just_enough_tokens",
    "eagle3+listed_graphs+16_seqs",
    "eagle3+decode_graphs+16_seqs",
    "eagle3+no_decode_graphs+16_seqs",
    "draft_model+listed_graphs",
)

_SHAPE = {
    "vocab_size": 512,
    "hidden_size": 512,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 16384,
    "dtype": "bfloat16",
}
_LLAMA = _SHAPE | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
_WITH_MTP = _SHAPE | {
    "model_type": "glm4_moe",
    "architectures": ["Glm4MoeForCausalLM"],
    "num_nextn_predict_layers": 1,
}
# As llm-compressor writes it.
_PER_HEAD_SCALES = {
    "quant_method": "compressed-tensors",
    "format": "dense",
    "config_groups": {},
    "ignore": [],
    "kv_cache_scheme": {
        "type": "float",
        "num_bits": 8,
        "strategy": "attn_head",
        "symmetric": True,
        "dynamic": False,
    },
}


def build(name, folder):
    """The case's engine arguments and environment variables."""
    method, *features = name.split("+")
    target = _WITH_MTP if method == "mtp" else _LLAMA
    if "per_head" in features:
        target = target | {"quantization_config": _PER_HEAD_SCALES}
    arguments = {"model": _save(folder / name, target), "skip_tokenizer_init": True}
    if method != "plain":
        drafter = {"method": method, "num_speculative_tokens": NUM_DRAFTS}
        if method in ("draft_model", "eagle", "eagle3"):
            drafter["model"] = _save(folder / name / "drafter", _LLAMA | {"num_hidden_layers": 1})
        arguments["speculative_config"] = drafter
    for feature in features:
        arguments |= FEATURES[feature]
    return {"arguments": arguments, "variables": {"VLLM_V1_SPANS_SHARE": str(int("share" in features))}}


def _save(folder, config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)
