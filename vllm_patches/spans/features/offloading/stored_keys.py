"""The keys under which spans leave the engine: for RAM, files and other replicas.

They are a stored format, which docs/offloading.md describes. Whatever changes a key, or the KV that it stands
for, needs a new `VERSION` of the keys. The pool's own hashes (`keys.py`) never leave the engine, and are free
to change.
"""

import json
import struct
from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import NamedTuple

from vllm_patches.spans.planning.keys import digest_of

VERSION = 1
SUFFIX = b"spanblck"


class Origin(NamedTuple):
    """All that a span's KV depends on, but for its tokens. An empty field stands for none."""

    model: bytes
    cache_salt: str
    adapter_name: str
    adapter_content: bytes
    block_size: int
    num_lookahead_tokens: int


def model_fingerprint(settings: Mapping[str, object], worker_digests: Sequence[bytes]) -> bytes:
    return digest_of([json.dumps(settings, sort_keys=True, separators=(",", ":")), *worker_digests])


def stored_keys(origin: Origin, tokens: Sequence[int], first_block: int) -> list[bytes]:
    """A key for each block from `first_block` on. Those before it are the anchor's, and are not stored."""
    size, lookahead = origin.block_size, origin.num_lookahead_tokens
    key = digest_of(
        [
            f"vllm-patches span {VERSION}",
            origin.model,
            origin.cache_salt,
            origin.adapter_name,
            origin.adapter_content,
            _numbers([size, lookahead]),
            _numbers(tokens[: first_block * size]),
        ]
    )
    keys = []
    for start in range(first_block * size, len(tokens), size):
        key = sha256(key + _numbers(tokens[start : start + size + lookahead])).digest()[:24] + SUFFIX
        keys.append(key)
    return keys


def _numbers(numbers: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(numbers)}I", *numbers)
