"""Block hashes for sources and for approximate KV. No ordinary request can arrive at either kind."""

import bisect
from array import array
from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Any

from vllm_patches.spans.planning.plan import Skip


class Document:
    """What a source computes: the anchor, then a span's document. `tenant` stands for salt and LoRA."""

    def __init__(self, tokens: Sequence[int], tenant: bytes, block_size: int) -> None:
        self.tokens = array("i", tokens)
        self.hashes: list[bytes] = []
        parent = sha256(b"span source" + tenant).digest()
        # The last block is hashed without its filler, which is never computed.
        for start in range(0, len(tokens), block_size):
            parent = sha256(parent + self.tokens[start : start + block_size].tobytes()).digest()
            self.hashes.append(parent)
        self.key = parent


class ApproximateHasher:
    """Takes over from vLLM's block hasher at a request's first spliced block.

    A block's hash covers its tokens, what is spliced into it and the hash before it. So requests share blocks
    exactly as far as their KV is the same, through generated tokens and into later turns too.
    """

    def __init__(
        self, skips: Sequence[Skip], documents: Mapping[Any, Document], block_size: int, root: bytes
    ) -> None:
        self._skips, self._documents, self._block_size, self._root = skips, documents, block_size, root

    def __call__(self, request: Any) -> list[bytes]:
        size, skips = self._block_size, self._skips
        first = len(request.block_hashes) * size
        if first + size > request.num_tokens:
            return []
        tokens = array("i", request.all_token_ids[first:])
        parent = request.block_hashes[-1] if request.block_hashes else self._root
        index = bisect.bisect_right(skips, first, key=lambda skip: skip.end)
        hashes = []
        for start in range(first, request.num_tokens - size + 1, size):
            end = start + size
            digest = sha256(b"spliced" + parent + tokens[start - first : end - first].tobytes())
            while index < len(skips) and skips[index].start < end:
                skip = skips[index]
                digest.update(b"%d %d %d " % (skip.start, min(skip.end, end), skip.offset))
                digest.update(self._documents[skip.span].key)
                if skip.end > end:
                    break
                index += 1
            parent = digest.digest()
            hashes.append(parent)
        return hashes
