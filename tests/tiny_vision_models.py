"""Two-layer vision models with random weights, each with a processor and a small tokenizer of its own."""

import json

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.tiny_models import _GROUPED, _SHAPE, _rope
from vllm_patches.spans.planning.anchor import PARAGRAPH

# Their ids are below those of `helpers.text`.
_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_SPECIAL += ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
VISION_START, VISION_END, IMAGE, VIDEO = 3, 4, 5, 6
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n"
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}"
    "{% for part in message['content'] %}{% if part['type'] == 'text' %}{{ part['text'] }}"
    "{% else %}<|vision_start|><|{{ part['type'] }}_pad|><|vision_end|>{% endif %}{% endfor %}"
    "{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_QWEN_TOKENS = {
    "vision_start_token_id": VISION_START,
    "vision_end_token_id": VISION_END,
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
}
_TOWER = {"depth": 2, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 128}
_TOWER |= {"patch_size": 4, "initializer_range": 0.12}
# A token stands for 8 by 8 pixels, and an image takes at most 64.
_PIXELS = {"patch_size": 4, "size": {"shortest_edge": 4 * 64, "longest_edge": 64 * 64}}


def picture(seed, width=48, height=32):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def _tokenizer():
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator([PARAGRAPH], 512, 1, show_progress=False, special_tokens=_SPECIAL)
    model = json.loads(trained.to_str())["model"]
    tokenizer = transformers.Qwen2Tokenizer(model["vocab"], [tuple(pair) for pair in model["merges"]])
    tokenizer.add_special_tokens({"additional_special_tokens": _SPECIAL[1:]})
    tokenizer.chat_template = _TEMPLATE
    return tokenizer


def _qwen2_5_vl():
    config = transformers.Qwen2_5_VLConfig(
        text_config=_SHAPE | {"num_key_value_heads": 2} | _rope(mrope_section=[4, 6, 6]),
        vision_config=_TOWER | {"fullatt_block_indexes": [1], "window_size": 16},
        **_QWEN_TOKENS,
    )
    images = transformers.Qwen2VLImageProcessor(**_PIXELS)
    videos = transformers.Qwen2VLVideoProcessor(**_PIXELS)
    return config, transformers.Qwen2_5_VLProcessor(images, _tokenizer(), videos, chat_template=_TEMPLATE)


def _qwen3_vl():
    config = transformers.Qwen3VLConfig(
        text_config=_SHAPE | _GROUPED | _rope(mrope_section=[6, 5, 5], mrope_interleaved=True),
        vision_config=_TOWER | {"deepstack_visual_indexes": [0], "num_position_embeddings": 64},
        **_QWEN_TOKENS,
    )
    images = transformers.Qwen2VLImageProcessor(**_PIXELS)
    videos = transformers.Qwen3VLVideoProcessor(**_PIXELS)
    return config, transformers.Qwen3VLProcessor(images, _tokenizer(), videos, chat_template=_TEMPLATE)


def _llava():
    """Plain RoPE. Every image takes 16 tokens."""
    tower = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config={"model_type": "clip_vision_model", "image_size": 32, "patch_size": 8, **tower},
        text_config={"model_type": "qwen3", **_SHAPE, **_GROUPED},
        image_token_index=IMAGE,
    )
    images = transformers.CLIPImageProcessor(
        size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32}
    )
    options = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    options |= {"image_token": _SPECIAL[IMAGE], "chat_template": _TEMPLATE}
    return config, transformers.LlavaProcessor(images, _tokenizer(), **options)


ARCHITECTURES = {"qwen2.5-vl": _qwen2_5_vl, "qwen3-vl": _qwen3_vl, "llava": _llava}


def build(name, folder):
    config, processor = ARCHITECTURES[name]()
    processor.save_pretrained(folder)
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    # vLLM expects the names that published checkpoints have.
    file = f"{folder}/model.safetensors"
    weights = {
        k.replace("vision_tower.", "vision_tower.vision_model."): v for k, v in load_file(file).items()
    }
    save_file(weights, file, {"format": "pt"})
    return str(folder)
