"""Block hashes for sources and for approximate KV. No ordinary request can arrive at either kind."""

import bisect
import struct
from array import array
from collections.abc import Iterable, Mapping, Sequence
from hashlib import sha256
from typing import Protocol

from vllm_patches.spans.planning.media import Media, within
from vllm_patches.spans.planning.segments import SplicedSegment

# Ends every hash of ours. KV events carry a hash's last 8 bytes, so ours can be told from vLLM's there.
HASH_SUFFIX = b"spanblck"
# In its place for a request's block that holds nothing but spliced KV.
EXPENDABLE_SUFFIX = b"spanxpnd"
_DIGEST_BYTES = 32 - len(HASH_SUFFIX)


def is_expendable_hash(block_hash: bytes) -> bool:
    """vLLM may have appended the number of a KV cache group."""
    return block_hash.startswith(EXPENDABLE_SUFFIX, _DIGEST_BYTES)


def is_our_hash(block_hash: bytes) -> bool:
    return block_hash.startswith((HASH_SUFFIX, EXPENDABLE_SUFFIX), _DIGEST_BYTES)


def digest_of(fields: Iterable[bytes | str]) -> bytes:
    """Each field goes behind its length, so that no two lists give the same bytes. Stored keys use it."""
    digest = sha256()
    for field in fields:
        data = field.encode("utf-8", "surrogatepass") if isinstance(field, str) else field
        digest.update(struct.pack("<Q", len(data)) + data)
    return digest.digest()


class Document:
    """What a source computes: the anchor, then a span's text. `tenant` stands for salt and LoRA adapter."""

    def __init__(
        self,
        tokens: Sequence[int],
        tenant: bytes,
        block_size: int,
        anchor: "Document | None" = None,
        num_lookahead_tokens: int = 0,
    ) -> None:
        """`anchor` is the whole blocks of the anchor, with which `tokens` begin. They are computed once.

        A block's hash covers `num_lookahead_tokens` more, on which a drafter's KV in the block depends.
        """
        self.tokens, self.tenant, self.anchor = array("i", tokens), tenant, anchor
        self.hashes: list[bytes] = list(anchor.hashes) if anchor else []
        parent = anchor.key if anchor else sha256(b"span source" + tenant).digest()
        # Unlike a prompt's, a source's last block gets a hash although it may not be full.
        for start in range(len(self.hashes) * block_size, len(tokens), block_size):
            covered = self.tokens[start : start + block_size + num_lookahead_tokens]
            digest = sha256(parent + covered.tobytes()).digest()
            parent = digest[:_DIGEST_BYTES] + HASH_SUFFIX
            self.hashes.append(parent)
        self.key: bytes = parent

    @property
    def own_hashes(self) -> list[bytes]:
        """Those past the anchor's shared blocks. Nothing is spliced from the others."""
        return self.hashes[len(self.anchor.hashes) if self.anchor else 0 :]


class HashedTokens(Protocol):
    """What vLLM shows to a block hasher."""

    block_hashes: list[bytes]
    all_token_ids: Sequence[int]
    num_tokens: int


class ApproximateHasher:
    """Takes over from vLLM's block hasher at a request's first spliced block.

    A block's hash covers its tokens and images, what is spliced into it and the hash before it. So requests
    share blocks exactly as far as their KV is the same, through generated tokens and into later turns too.

    By a block's index, `restarts` has what stands for the hash before it, where a stage begins. `revisions`
    has the signature of the last repair that wrote it again, which changes no other block's hash.
    `probed` is the first block of a probe, and its stage's key. No block from there on is ever published.
    """

    def __init__(
        self,
        segments: Sequence[SplicedSegment],
        documents: Mapping[int, Document],
        block_size: int,
        root: bytes,
        num_lookahead_tokens: int = 0,
        media: Sequence[Media] = (),
        is_shared: bool = False,
        restarts: Mapping[int, bytes] | None = None,
        revisions: Mapping[int, bytes] | None = None,
        probed: tuple[int, bytes] | None = None,
    ) -> None:
        # As in vLLM's hashes, a block waits for and covers the later tokens that a drafter's KV depends on.
        self._lookahead, self._probed = num_lookahead_tokens, probed
        # With shared blocks, which tokens a block holds depends on where their segment ends.
        self._is_shared = is_shared
        self._media, self._restarts, self._revisions = media, restarts or {}, revisions or {}
        self._segments, self._documents, self._block_size, self._root = segments, documents, block_size, root

    def __call__(self, request: HashedTokens) -> list[bytes]:
        """The hashes of the full blocks that have none yet."""
        size, segments = self._block_size, self._segments
        first = len(request.block_hashes) * size
        if first + size + self._lookahead > request.num_tokens:
            return []
        tokens = array("i", request.all_token_ids[first:])
        parent = request.block_hashes[-1] if request.block_hashes else self._root
        index = bisect.bisect_right(segments, first, key=lambda segment: segment.end)
        hashes: list[bytes] = []
        starts = range(first, request.num_tokens - self._lookahead - size + 1, size)
        for start in starts:
            if self._probed and start >= self._probed[0] * size:
                key = self._probed[1][: _DIGEST_BYTES - 8]
                return hashes + [b"%s%08x%s" % (key, one, HASH_SUFFIX) for one in starts[len(hashes) :]]
            end, num_spliced = start + size, 0
            covered = tokens[start - first : end - first + self._lookahead]
            digest = sha256(b"spliced" + self._restarts.get(start // size, parent) + covered.tobytes())
            if self._media and (media := within(self._media, start, end + self._lookahead)):
                digest.update(ascii(list(media)).encode())
            while index < len(segments) and segments[index].start < end:
                segment = segments[index]
                digest.update(b"%d %d %d " % (segment.start, min(segment.end, end), segment.offset))
                digest.update(self._documents[segment.span].key)
                if self._is_shared:
                    digest.update(b"shared up to %d " % segment.end)
                num_spliced += min(segment.end, end) - max(segment.start, start)
                if segment.end > end:
                    break
                index += 1
            parent = digest.digest()[:_DIGEST_BYTES] + (
                EXPENDABLE_SUFFIX if num_spliced == size else HASH_SUFFIX
            )
            revision = self._revisions.get(start // size)
            hashes.append(
                sha256(revision + parent).digest()[:_DIGEST_BYTES] + HASH_SUFFIX if revision else parent
            )
        return hashes
