"""Hashes of a prompt's windows and prefixes, each kind in a few passes over the whole prompt."""

from hashlib import sha256

import numpy as np

# A repeat is noticed by its windows of this many tokens. A power of two.
WINDOW = 32

_ODD = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
_HALF = np.uint64(32)


def of_windows(tokens: np.ndarray, tenant: bytes) -> np.ndarray:
    """Entry i stands for tokens[i : i + WINDOW], wherever those stand."""
    hashes, width = _mixed(tokens.astype(np.uint64) + _seed(tenant)), 1
    while width < WINDOW:
        hashes = _mixed(hashes[:-width]) + hashes[width:]
        width *= 2
    return hashes


def of_prefixes(tokens: np.ndarray, tenant: bytes) -> np.ndarray:
    """Entry i stands for tokens[: i + 1]."""
    places = np.arange(len(tokens), dtype=np.uint64) * _ODD[0]
    return np.cumsum(_mixed(_mixed(tokens.astype(np.uint64) + _seed(tenant)) + places))


def _seed(tenant: bytes) -> np.uint64:
    return np.uint64(int.from_bytes(sha256(tenant).digest()[:8], "little"))


def _mixed(values: np.ndarray) -> np.ndarray:
    values = values * _ODD[1]
    values ^= values >> _HALF
    values *= _ODD[2]
    values ^= values >> _HALF
    return values
