"""What an engine remembers of its tenants' prompts, and the spans that follow from it for a new one."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vllm_patches.spans.features.discovery import fingerprints, history, passages
from vllm_patches.spans.features.discovery.boundaries import Boundaries, Vocabulary
from vllm_patches.spans.features.discovery.history import History, Passage
from vllm_patches.spans.features.discovery.parts import LongParts
from vllm_patches.spans.features.discovery.prefixes import Prefixes
from vllm_patches.spans.features.discovery.taught import Taught
from vllm_patches.spans.planning.intervals import subtract
from vllm_patches.spans.planning.policies import GapPolicy
from vllm_patches.spans.planning.repair import Asked
from vllm_patches.spans.planning.segments import places
from vllm_patches.spans.prompt.markers import MAX_SPANS, Marked

# A repeat of so many messages is a conversation's history.
_HISTORY = 4


class Prompt(NamedTuple):
    """
    tenant: stands for the salt and the LoRA adapter.
    prefix_hit: how many of the tokens vLLM's prefix cache has.
    media: where the placeholder tokens of each image start and end, and a hash of the image.
    long_parts: chat parts that the front end has marked for their length.
    """

    tenant: bytes
    token_ids: Sequence[int]
    prefix_hit: int = 0
    media: Sequence[tuple[int, int, str]] = ()
    long_parts: Sequence[Marked] = ()


@dataclass(frozen=True)
class Sighting:
    """A prompt that has been searched. Give it back to `Index.record` once it is known how it is computed."""

    spans: list[Marked]
    prefix_hashes: np.ndarray
    first_length: int


class Index:
    """`capacity` is how many prompt tokens are remembered. It fixes the memory, at 10.5 bytes for each."""

    def __init__(self, vocabulary: Vocabulary, capacity: int = history.CAPACITY) -> None:
        self._vocabulary, self._capacity = vocabulary, capacity
        self._taught = Taught(vocabulary, capacity // 2)
        self.forget_prompts()

    def forget_prompts(self) -> None:
        """Taught documents stay."""
        self._history, self._prefixes = History(self._capacity), Prefixes(self._capacity // 8)
        self._long_parts = LongParts()

    def teach(self, tenant: bytes, token_ids: Sequence[int]) -> None:
        """From now on, a prompt that holds this document has it as a span. It is given without the anchor."""
        self._taught.add(tenant, token_ids)

    def forget(self, tenant: bytes, token_ids: Sequence[int]) -> None:
        """Undoes `teach`. Like any text, the document is still found if it repeats from prompt to prompt."""
        self._taught.remove(tenant, token_ids)

    def see(self, prompt: Prompt, policy: GapPolicy | None = None) -> Sighting:
        """Find the prompt's spans, and remember its text. `policy` is the one that will repair them."""
        tenant, tokens = prompt.tenant, _with_media_masked(prompt)
        hashes = fingerprints.of_prefixes(tokens, tenant)
        num_seen = self._prefixes.exact_length(hashes)
        first, earlier, first_length = max(num_seen, prompt.prefix_hit), [], len(tokens)
        if continued := self._prefixes.continued(hashes, first):
            earlier, first_length = list(continued.spans), continued.first_length
            first = num_seen = min(continued.length, len(tokens))
        new = []
        if len(tokens) - num_seen >= fingerprints.WINDOW:
            windows = fingerprints.of_windows(tokens, tenant)
            taught = self._taught.find(tenant, tokens, windows)
            found, is_first_edit = self._passages(tenant, tokens, windows, first)
            found = _outside(found, taught) if taught else found
            whole = [Passage(span.start, span.end, True, True) for span in taught]
            self._history.add(tenant, tokens, windows, found + whole, num_seen)
            repeats = [] if is_first_edit else [Marked(passage.start, passage.end) for passage in found]
            new = _from(first, [*taught, *repeats], prompt.token_ids)
        new = new[: MAX_SPANS - len(earlier)]
        spans = [*earlier, *new]
        if policy and not earlier and self._would_lose_a_prefix_hit(hashes, spans, policy):
            return Sighting([], hashes, first_length)
        if prompt.long_parts:
            spans = self._long_parts.merge(tenant, prompt.token_ids, prompt.long_parts, spans)
        return Sighting(spans, hashes, first_length)

    def record(self, sighting: Sighting, is_spliced: bool) -> None:
        self._prefixes.add(
            sighting.prefix_hashes, sighting.spans if is_spliced else (), sighting.first_length
        )

    def _would_lose_a_prefix_hit(
        self, hashes: np.ndarray, spans: Sequence[Marked], policy: GapPolicy
    ) -> bool:
        """Stock vLLM would hit all these spans, and a probe would repair them anew for every such prompt.

        Computed exactly once, they are a prefix hit from then on.
        """
        is_repeated = bool(spans) and self._prefixes.was_spliced_up_to(hashes, spans[-1].end)
        return is_repeated and policy.plan_probe(places(spans), Asked(spans[-1].end)) is not None

    def _passages(
        self, tenant: bytes, tokens: np.ndarray, windows: np.ndarray, first: int
    ) -> tuple[list[Passage], bool]:
        """Also whether they are a conversation's history, behind its first change.

        Most histories then only grow again, and storing their messages would cost more than it saves.
        """
        matches = self._history.matches(tenant, tokens, windows, first)
        matches = [match for match in matches if match.end - match.start >= passages.MIN_TOKENS]
        if not matches:
            return [], False
        inherited = [passage for match in matches for passage in self._history.passages_in(match)]
        boundaries = Boundaries(tokens, self._vocabulary)
        is_history = (boundaries.num_messages(max(one.start, first), one.end) >= _HISTORY for one in matches)
        return passages.settle(matches, inherited, boundaries, first), not inherited and any(is_history)


def _with_media_masked(prompt: Prompt) -> np.ndarray:
    """Placeholders become numbers below -1, which match nothing but still tell one prefix from another."""
    tokens = np.array(prompt.token_ids, np.int32)
    for start, end, key in prompt.media:
        tokens[start:end] = -2 - zlib.crc32(key.encode()) // 4
    return tokens


def _outside(found: Sequence[Passage], taught: Sequence[Marked]) -> list[Passage]:
    taken = [(span.start, span.end) for span in taught]
    return [
        passage._replace(start=start, end=end)
        for passage in found
        for start, end in subtract(passage.start, passage.end, taken)
        if end - start >= passages.MIN_TOKENS
    ]


def _from(first: int, spans: Sequence[Marked], token_ids: Sequence[int]) -> list[Marked]:
    """What lies before `first` of a span goes into its head, so that the document keeps its source."""
    return [
        Marked(
            max(span.start, first), span.end, (*span.head, *token_ids[span.start : first]), tuple(span.tail)
        )
        for span in sorted(spans, key=lambda span: span.start)
        if span.end - first > max(first - span.start, 0)
    ]
