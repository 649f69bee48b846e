"""The reference, for a prompt with images. Their positions are those that `transformers` gives them."""

import torch
import transformers

from tests.spans.reference import Reference
from tests.tiny_vision_models import IMAGE, VIDEO


class VisionReference(Reference):
    model_class = transformers.AutoModelForImageTextToText

    def __init__(self, model, anchor):
        super().__init__(model, anchor)
        self._processor, self._inputs = transformers.AutoProcessor.from_pretrained(model), {}

    def seeing(self, images=(), video=None):
        self._inputs = dict(self._processor.image_processor(images, return_tensors="pt")) if images else {}
        if video is not None:
            self._inputs |= self._processor.video_processor([video], return_tensors="pt")
        return self

    def _run(self, *args, **options):
        return super()._run(*args, **options, **self._inputs)

    def _media(self, prompt):
        return [(place, place + 1) for place, token in enumerate(prompt) if token in (IMAGE, VIDEO)]

    def _rotary_positions(self, tokens, spans, position, sequence):
        if not hasattr(self.model.model, "get_rope_index"):
            return position[None]
        ids = torch.tensor([tokens])
        grids = {name: value for name, value in self._inputs.items() if name.endswith("grid_thw")}
        in_prompt, _ = self.model.model.get_rope_index(ids, (ids == IMAGE) + 2 * (ids == VIDEO), **grids)
        # A document and its anchor count on from where the span starts.
        origin = torch.where(
            sequence == 0, position, torch.tensor([0, *(span[0] for span in spans)])[sequence]
        )
        return in_prompt[:, :, origin] + position - origin
