"""A small config for each model that the support page names, from the class that its checkpoints use."""

import functools

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests import tiny_vision_models
from tests.tiny_models import _GROUPED, _LATENT, _SHAPE, ARCHITECTURES

_QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_GLM_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_DELTA_NET = _GROUPED | {"layer_types": ["linear_attention", "full_attention"]}
_DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}


def _config(model_type, differences):
    architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]]
    return transformers.AutoConfig.for_model(model_type, architectures=architectures, **_SHAPE | differences)


def _small(model_type, differences=_GROUPED):
    return functools.partial(_config, model_type, differences)


def _tiny(name, **more):
    model_type, differences = ARCHITECTURES[name]
    return _small(model_type, differences | more)


def _vision(name):
    config, _ = tiny_vision_models.ARCHITECTURES[name]()
    config.architectures = [type(config).__name__.replace("Config", "ForConditionalGeneration")]
    return config


def _kimi_k2():
    config = _tiny("deepseek-v3")()
    config.__class__ = type("KimiK2Config", (type(config),), {"model_type": "kimi_k2"})
    return config


def _kimi_linear():
    from vllm.transformers_utils.configs.kimi_linear import KimiLinearConfig

    layers = {"kda_layers": [1], "full_attn_layers": [2], "num_heads": 2, "head_dim": 128}
    return KimiLinearConfig(
        architectures=["KimiLinearForCausalLM"],
        linear_attn_config=layers | {"short_conv_kernel_size": 4},
        **_SHAPE | _LATENT | {"q_lora_rank": None, "mla_use_nope": True, "first_k_dense_replace": 2},
    )


CONFIGS = {
    "Llama 3": _tiny("llama3"),
    "Llama 4": _tiny("llama4"),
    "Qwen2.5": _tiny("qwen2"),
    "Qwen3": _tiny("qwen3"),
    "Qwen3 MoE": _small("qwen3_moe", _GROUPED | _QWEN_EXPERTS),
    "Qwen2.5-VL": functools.partial(_vision, "qwen2.5-vl"),
    "Qwen3-VL": functools.partial(_vision, "qwen3-vl"),
    "Qwen3-Next": _small("qwen3_next", _DELTA_NET | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 64}),
    "Qwen3.5": _small("qwen3_5_text", _DELTA_NET),
    "DeepSeek V3 and R1": _tiny("deepseek-v3"),
    "DeepSeek V3.2": _small("deepseek_v32", _LATENT),
    "DeepSeek V4": _small("deepseek_v4", {}),
    "Kimi K2": _kimi_k2,
    "Kimi Linear": _kimi_linear,
    "GLM-4": _tiny("glm4"),
    "GLM-4.5 to 4.7": _small("glm4_moe", _GROUPED | _GLM_EXPERTS),
    "GLM-4.7-Flash": _tiny("glm-4.7-flash"),
    "GLM-5": _small("glm_moe_dsa", _LATENT),
    "Gemma 3": _tiny("gemma3"),
    "Gemma 4": _tiny("gemma4"),
    "gpt-oss": _tiny("gpt-oss"),
    "Mistral": _tiny("mistral"),
    "Mixtral": _tiny("mixtral"),
    "Ministral 3": _small("ministral3", _GROUPED | {"max_position_embeddings": 262144}),
    "Granite 3": _small("granite", {"num_key_value_heads": 2}),
    "Granite 4.0 without an H in its name": _tiny("granite-4"),
    "Granite 4.0 H": _tiny("granite-4", layer_types=["mamba", "attention"]),
    "LFM2": _tiny("lfm2"),
    "Nemotron-4 and Minitron": _small("nemotron"),
    "Nemotron-H and Nemotron 3": _small(
        "nemotron_h", _GROUPED | {"layers_block_type": ["mamba", "attention"], "mamba_num_heads": 8}
    ),
}
