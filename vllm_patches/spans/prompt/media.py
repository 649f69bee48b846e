"""Following spans through the expansion of a prompt's images and videos.

vLLM tokenises a prompt with a placeholder for each image, and then puts the image's tokens in its place. How
many those are, and what goes around them, differs by model. But the text between images keeps its tokens:

    as sent     Look: <image> [ span ] Why?
    expanded    Look: <start> <image> <image> <image> <end> [ span ] Why?
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from vllm_patches.spans.fallbacks import FallbackReason
from vllm_patches.spans.prompt import chat
from vllm_patches.spans.prompt.markers import Marked, Markers


def follow_indices(given: Markers, sent: Sequence[int] | None, expanded: Sequence[int]) -> Markers:
    """The markers as they lie in `expanded`. `sent` is None unless the client itself sent token ids."""
    if not given.spans:
        return given
    if sent is not None:
        starts = find_again(sent, [(span.start, span.end) for span in given.spans], expanded)
        spans = [
            Marked(start, start + span.end - span.start)
            for span, start in zip(given.spans, starts, strict=True)
            if start is not None
        ]
        if len(spans) == len(given.spans):
            return replace(given, spans=spans)
    return Markers(fallback=FallbackReason.MULTIMODAL)


def find_again(
    before: Sequence[int], stretches: Sequence[tuple[int, int]], after: Sequence[int]
) -> Iterator[int | None]:
    """Where each stretch of `before` starts in `after`, if it is there in one piece.

    The same tokens may also appear earlier, unmarked. So the n-th appearance is matched with the n-th.
    """
    # With a character for each token, str does the search.
    old, new = ("".join(map(chr, tokens)) for tokens in (before, after))
    old_end = new_end = 0
    for start, end in stretches:
        wanted, position = old[start:end], new_end
        for _ in range(old.count(wanted, old_end, start) + 1):
            if (found := new.find(wanted, position)) < 0:
                yield None
                break
            position = found + len(wanted)
        else:
            old_end, new_end = end, position
            yield found


def text_only(message: object) -> object:
    """A message without its images, which vLLM would fetch again if it rendered them again."""
    if not isinstance(message, dict) or not isinstance(content := message.get("content"), list | tuple):
        return message
    return {**message, "content": [item for item in content if chat.text_of(item) is not None]}
