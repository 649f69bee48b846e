"""A tiny target and its `speculative_config`, for each method of speculative decoding."""

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests import tiny_models

NUM_DRAFTS = 3
WITHOUT_KV = {
    "ngram": {"prompt_lookup_min": 1, "prompt_lookup_max": 2},
    "suffix": {"suffix_decoding_max_tree_depth": 2, "suffix_decoding_corpus_tokens": 1024},
}
_EXPERTS = {"n_routed_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 64}
_GLM_4_5 = ("glm4_moe", tiny_models._GROUPED | _EXPERTS | {"first_k_dense_replace": 0})


def build(method, tiny, folder):
    """The target's folder, and the config. A draft model is the target itself."""
    config = {"method": method, "num_speculative_tokens": NUM_DRAFTS}
    if method in WITHOUT_KV:
        return tiny("qwen3"), config | WITHOUT_KV[method]
    if method == "draft_model":
        return tiny("qwen3"), config | {"model": tiny("qwen3")}
    if method == "mtp":
        return build_with_mtp(folder), config
    return tiny("qwen3"), config | {"model": build_eagle(folder, method)}


def build_pair(name, tiny, folder):
    """As `build`, for targets whose caches are of other kinds."""
    config = {"method": "mtp", "num_speculative_tokens": NUM_DRAFTS}
    if name == "deepseek-v3":
        return build_with_mtp(folder, architecture=tiny_models.ARCHITECTURES[name]), config
    if name == "gemma4":
        return tiny(name), config | {"model": build_gemma4_assistant(folder)}
    return tiny(name), config | {"method": "draft_model", "model": tiny("phi")}


def _random(*shape):
    return torch.randn(shape) * 0.12


def _save(folder, model_type, **differences):
    """Returns the weights, as a published checkpoint names them."""
    options = tiny_models._SHAPE | differences
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(model_type, **options)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return load_file(f"{folder}/model.safetensors")


def build_eagle(folder, method):
    """One Llama layer. Its RoPE base and its number of KV heads are not the target's."""
    differences = {"num_hidden_layers": 1, "num_key_value_heads": 1, "head_dim": 32} | tiny_models._rope(
        theta=500.0
    )
    if method == "eagle3":
        differences["eagle_aux_hidden_state_layer_ids"] = [0, 1, 2]
    saved = _save(folder, "llama", **differences)
    weights = {name.removeprefix("model."): value for name, value in saved.items()}
    size = tiny_models._SHAPE["hidden_size"]
    del weights["embed_tokens.weight"]
    if method == "eagle":
        for name in ("lm_head", "norm", "layers.0.input_layernorm"):
            del weights[f"{name}.weight"]
        weights["fc.weight"] = _random(size, 2 * size)
    else:
        for name in (f"layers.0.self_attn.{kind}_proj.weight" for kind in "qkv"):
            weights[name] = _random(len(weights[name]), 2 * size)
        weights |= {"fc.weight": _random(size, 3 * size), "layers.0.hidden_norm.weight": torch.ones(size)}
    save_file(weights, f"{folder}/model.safetensors")
    return str(folder)


def build_with_mtp(folder, num_modules=1, architecture=_GLM_4_5):
    """The layers after the first two are its MTP modules."""
    model_type, differences = architecture
    weights = _save(folder, model_type, num_hidden_layers=2 + num_modules, **differences)
    size = tiny_models._SHAPE["hidden_size"]
    for layer in (f"model.layers.{2 + number}" for number in range(num_modules)):
        norms = ("enorm", "hnorm", "shared_head.norm")
        weights |= {f"{layer}.{name}.weight": torch.ones(size) for name in norms}
        weights[f"{layer}.eh_proj.weight"] = _random(size, 2 * size)
        weights[f"{layer}.shared_head.head.weight"] = weights["lm_head.weight"].clone()
        weights[f"{layer}.embed_tokens.weight"] = weights["model.embed_tokens.weight"].clone()
    save_file(weights, f"{folder}/model.safetensors")
    config = transformers.AutoConfig.from_pretrained(folder)
    config.update({"num_hidden_layers": 2, "num_nextn_predict_layers": num_modules})
    config.save_pretrained(folder)
    return str(folder)


def build_gemma4_assistant(folder):
    """It has no KV of its own, and reads the target's."""
    text = tiny_models._SHAPE | tiny_models.ARCHITECTURES["gemma4"][1] | {"vocab_size_per_layer_input": 0}
    config = transformers.AutoConfig.for_model(
        "gemma4_assistant",
        text_config={"model_type": "gemma4_text", **text},
        backbone_hidden_size=text["hidden_size"],
    )
    torch.manual_seed(1)
    transformers.Gemma4AssistantForCausalLM(config).save_pretrained(folder)
    return str(folder)
