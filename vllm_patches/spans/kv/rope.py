"""Rotary position embeddings: finding a model's, and turning keys by a difference in position."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Rope:
    """Radians per position for each pair of dimensions: (2i, 2i+1) if interleaved, else (i, i+n)."""

    frequencies: tuple[float, ...] = ()
    interleaved: bool = False

    def angles(self, shifts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Cosines and sines as [tokens, 1, pairs]. In float32, far angles would be visibly off."""
        distinct, which = shifts.unique_consecutive(return_inverse=True)
        angles = distinct.double()[:, None, None] * torch.tensor(self.frequencies, dtype=torch.float64)
        return angles.cos().float()[which], angles.sin().float()[which]

    def turn(self, keys: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> None:
        """In place, on float32 [tokens, heads, size]. Dimensions past the pairs stay as they are."""
        pairs = len(self.frequencies)
        if self.interleaved:
            x, y = keys[..., 0 : 2 * pairs : 2], keys[..., 1 : 2 * pairs : 2]
        else:
            x, y = keys[..., :pairs], keys[..., pairs : 2 * pairs]
        x_sin = x * sin
        x.mul_(cos).addcmul_(y, sin, value=-1)
        y.mul_(cos).add_(x_sin)


def candidates(model: torch.nn.Module) -> list[Rope]:
    """No rotation, and each of the loaded model's sets of frequencies in both styles.

    Which layer uses which is written differently in every model, so the self-check finds out by trying.
    """
    found = dict.fromkeys(tuple(row.tolist()) for module in model.modules() for row in _frequencies(module))
    return [Rope(), *(Rope(frequencies, style) for frequencies in found for style in (False, True))]


def _frequencies(module: torch.nn.Module) -> Iterator[torch.Tensor]:
    for name, buffer in module.named_buffers(recurse=False):
        if name.endswith("inv_freq") and "original" not in name and buffer.dim() == 1:
            yield buffer
        elif name == "cos_sin_cache" and buffer.dim() == 2 and buffer.is_floating_point():
            if buffer.dtype != torch.float32 and hasattr(module, "_compute_cos_sin_cache"):
                buffer = module._compute_cos_sin_cache()
            # Position 1 has every kind of scaling in it, and YaRN's magnitude factor cancels.
            cos, sin = buffer[1].cpu().double().chunk(2)
            yield torch.atan2(sin, cos)
        elif name == "embed_positions" and buffer.dim() == 2:
            # GPT-J's table, in the other order.
            sin, cos = buffer[1].cpu().double().chunk(2)
            yield torch.atan2(sin, cos)
