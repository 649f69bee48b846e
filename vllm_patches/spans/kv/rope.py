"""Rotary position embeddings: rotating keys by a difference in position."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Rope:
    """Radians per position for each pair of dimensions: (2i, 2i+1) if interleaved, else (i, i+n)."""

    frequencies: tuple[float, ...] = ()
    interleaved: bool = False

    @property
    def size(self) -> int:
        """The number of dimensions that it rotates."""
        return 2 * len(self.frequencies)

    def angles(self, shifts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Cosines and sines as [tokens, 1, pairs]. In float32, far angles would be visibly off."""
        distinct, which = shifts.unique_consecutive(return_inverse=True)
        angles = distinct.double()[:, None, None] * torch.tensor(self.frequencies, dtype=torch.float64)
        return angles.cos().float()[which], angles.sin().float()[which]

    def rotate(self, keys: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> None:
        """In place, on float32 [tokens, heads, size]."""
        pairs = len(self.frequencies)
        if self.interleaved:
            x, y = keys[..., 0 : 2 * pairs : 2], keys[..., 1 : 2 * pairs : 2]
        else:
            x, y = keys[..., :pairs], keys[..., pairs : 2 * pairs]
        x_sin = x * sin
        x.mul_(cos).addcmul_(y, sin, value=-1)
        y.mul_(cos).add_(x_sin)


def fixed_point(frequency: float) -> int:
    """Radians as a signed 64-bit fraction of a full circle."""
    return (round(frequency / math.tau * 2**64) + 2**63) % 2**64 - 2**63


def candidates(frequency_sets: Iterable[Sequence[float]]) -> list[Rope]:
    """No rotation, and each distinct set of frequencies in both styles."""
    distinct = dict.fromkeys(map(tuple, frequency_sets))
    return [Rope(), *(Rope(frequencies, style) for frequencies in distinct for style in (False, True))]
