"""Two-layer models with random weights, built from their `transformers` config classes."""

import torch
import transformers
from safetensors.torch import load_file, save_file

from vllm_patches.bench.samples import MODEL, REVISION

_SHAPE = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 16384,
    # Large enough for sharp attention, so that a misplaced key shows in the output.
    "initializer_range": 0.12,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 32}
_ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 48}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}

_HYBRID = {"num_hidden_layers": 4, "num_key_value_heads": 2}
_GEMMA4 = _GROUPED | _ALTERNATING | {"global_head_dim": 64, "hidden_size_per_layer_input": 0}


def _rope(kind="default", theta=10000.0, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **more}}


_LLAMA3 = _rope(
    "llama3",
    5e5,
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=8192,
)
_YARN = _rope("yarn", 1e6, factor=4.0, original_max_position_embeddings=4096, beta_fast=32.0, beta_slow=1.0)
_TWO_BASES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
}

# A latent cache and heads of the published sizes, which a GPU's kernels need. The second layer has experts.
_LATENT = {
    "kv_lora_rank": 512,
    "q_lora_rank": 48,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 64,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "initializer_range": 0.06,
}
_DEEPSEEK_YARN = _rope(
    "yarn",
    factor=4.0,
    original_max_position_embeddings=4096,
    beta_fast=32.0,
    beta_slow=1.0,
    mscale=1.0,
    mscale_all_dim=1.0,
)

# Name: model type, and what differs from _SHAPE.
ARCHITECTURES = {
    "llama": ("llama", _GROUPED),
    "llama3": ("llama", _GROUPED | _LLAMA3),
    "qwen2": ("qwen2", _GROUPED),
    "qwen3": ("qwen3", _GROUPED),
    "qwen3-yarn": ("qwen3", _GROUPED | _YARN),
    "mistral": ("mistral", _GROUPED | {"sliding_window": 160}),
    "mixtral": ("mixtral", _GROUPED | _EXPERTS),
    "phi": ("phi", _rope(partial_rotary_factor=0.5)),
    "gpt-neox": ("gpt_neox", _rope(partial_rotary_factor=0.25)),
    "gpt-j": ("gptj", {"rotary_dim": 16}),
    "glm": ("glm", _GROUPED),
    "glm4": ("glm4", _GROUPED),
    "gemma3": ("gemma3_text", _GROUPED | _ALTERNATING | {"rope_parameters": _TWO_BASES}),
    # As the larger sizes: the full layers have the least KV, and so the longer blocks.
    "gemma4": (
        "gemma4_text",
        _GEMMA4 | {"num_key_value_heads": 4, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    # As E2B and E4B: the sliding layers have the longer blocks, and later layers read earlier ones' KV.
    "gemma4-e": (
        "gemma4_text",
        _GEMMA4
        | {"num_hidden_layers": 4, "layer_types": _ALTERNATING["layer_types"] * 2, "num_kv_shared_layers": 2}
        | {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 512},
    ),
    "smollm3": ("smollm3", _GROUPED | {"no_rope_layers": [1, 0]}),
    "llama4": (
        "llama4_text",
        _GROUPED
        | {"no_rope_layers": [1, 0], "attention_chunk_size": 64, "intermediate_size_mlp": 128}
        | {"num_local_experts": 2, "num_experts_per_tok": 1},
    ),
    "gpt-oss": ("gpt_oss", _GROUPED | _ALTERNATING | _EXPERTS | _YARN),
    # A class that can have Mamba layers, with none of them, as in granite-4.0-350m.
    "granite-4": (
        "granitemoehybrid",
        {"num_key_value_heads": 2, "layer_types": ["attention"] * 2, "position_embedding_type": "rope"}
        | {"num_local_experts": 0, "shared_intermediate_size": 128, "attention_multiplier": 0.18}
        | {"mamba_n_heads": 8}
        | _rope(),
    ),
    "dynamic-rope": ("llama", _GROUPED | _rope("dynamic", factor=2.0)),
    "long-rope": (
        "phi3",
        {"original_max_position_embeddings": 4096}
        | _rope("longrope", short_factor=[1.0] * 16, long_factor=[2.0] * 16),
    ),
    "deepseek-v3": ("deepseek_v3", _LATENT | _DEEPSEEK_YARN),
    "deepseek-v3-without-q-lora": ("deepseek_v3", _LATENT | _DEEPSEEK_YARN | {"q_lora_rank": None}),
    "glm-4.7-flash": ("glm4_moe_lite", _LATENT | {"qk_nope_head_dim": 192, "v_head_dim": 256} | _rope()),
    "mla": (
        "deepseek_v2",
        {
            "kv_lora_rank": 32,
            "q_lora_rank": 32,
            "qk_nope_head_dim": 32,
            "qk_rope_head_dim": 32,
            "v_head_dim": 64,
        }
        | {"first_k_dense_replace": 2, "n_routed_experts": 2, "num_experts_per_tok": 1},
    ),
    "lfm2": (
        "lfm2",
        _HYBRID | {"layer_types": ["conv", "full_attention"] * 2, "conv_dim": 128, "block_dim": 128},
    ),
    "granite-4-h": (
        "granitemoehybrid",
        _HYBRID
        | {"layer_types": ["mamba", "attention"] * 2, "position_embedding_type": "nope"}
        | {"num_local_experts": 0, "shared_intermediate_size": 128, "attention_multiplier": 0.18}
        | {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_expand": 1, "mamba_d_state": 8}
        | {"mamba_chunk_size": 16},
    ),
    # With more recurrent layers than others, as published, so that they make several KV cache groups.
    "qwen3.5": (
        "qwen3_5_text",
        _HYBRID
        | {
            "num_hidden_layers": 6,
            "layer_types": ["linear_attention", "linear_attention", "full_attention"] * 2,
        }
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 32}
        | {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
        | _rope(partial_rotary_factor=0.5, mrope_section=[4, 2, 2], mrope_interleaved=True),
    ),
    "mamba2": (
        "mamba2",
        {"num_heads": 4, "head_dim": 32, "expand": 1, "state_size": 8, "n_groups": 1, "chunk_size": 16},
    ),
}


def build(name, folder, chat=False):
    """With `chat`, the model has SmolLM2's tokenizer and chat template, or those of the model so named."""
    model_type, differences = ARCHITECTURES[name]
    options = _SHAPE | differences
    if chat:
        source, revision = (MODEL, REVISION) if chat is True else (chat, None)
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, revision=revision)
        tokenizer.save_pretrained(folder)
        options["vocab_size"] = len(tokenizer)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **options)
    )
    for parameter_name, parameter in model.named_parameters():
        if parameter_name.endswith("sinks"):
            parameter.data.normal_(2.0, 1.0)
        if model_type == "gemma4_text" and parameter_name.endswith("k_norm.weight"):
            # Gemma 4 does not scale its attention scores. Trained weights do that here.
            parameter.data.fill_(0.25)
        if parameter_name.endswith("dt_bias"):
            # As in trained models, some heads remember for long. A state that was lost must show.
            parameter.data = torch.linspace(-6, -1, len(parameter))
    model.save_pretrained(folder)
    return str(folder)


def build_with_vision(folder):
    """A LLaVA whose images are 16 pixels wide and take 4 tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, revision=REVISION)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    images = transformers.CLIPImageProcessor(
        size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16}
    )
    options = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    transformers.LlavaProcessor(images, tokenizer, **options).save_pretrained(folder)
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config={"model_type": "clip_vision_model", "image_size": 16, "patch_size": 8, **vision},
        text_config={"model_type": "qwen3", **_SHAPE, **_GROUPED, "vocab_size": len(tokenizer)},
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    torch.manual_seed(0)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    # vLLM expects the names that published checkpoints have.
    file = f"{folder}/model.safetensors"
    save_file(
        {k.replace("vision_tower.", "vision_tower.vision_model."): v for k, v in load_file(file).items()},
        file,
    )
    return str(folder)
