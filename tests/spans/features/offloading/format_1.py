"""The model and prompt of the folder `format-1`. Run as a script at commit 11f2b6a, this writes that folder.

vLLM names the folder after the model's path, so that is relative.
"""

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests import tiny_models
from tests.spans.helpers import ENVIRONMENT, Case, doc, engine, environment, text
from tests.spans.offloading import on_disk, settle

CASE = Case.of(text(0, 5), doc(1, 40), text(5, 12))


def build_model():
    """Normal random numbers can differ between processors in their last bit. These cannot."""
    tiny_models.build("llama", "model")
    generator, weights = np.random.RandomState(0), load_file("model/model.safetensors")
    for name, weight in sorted(weights.items()):
        values = torch.from_numpy(generator.randint(-50, 51, weight.shape)).float() / 256
        weights[name] = values if weight.ndim > 1 else weight.clone()
    save_file(weights, "model/model.safetensors", {"format": "pt"})
    return "model"


if __name__ == "__main__":
    with environment(**ENVIRONMENT), engine(build_model(), **on_disk("format-1")) as llm:
        CASE.run(llm, 4)
        settle(llm)
