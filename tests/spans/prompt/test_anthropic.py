"""What reading the markers of a request to `/v1/messages` costs."""

import pytest

from vllm_patches.spans.prompt import anthropic, ignored


def request_of(blocks):
    return {"messages": [{"role": "user", "content": blocks}]}


@pytest.mark.parametrize(
    ("count", "marks_automatically", "is_followed"),
    [(4096, True, True), (4097, True, False), (1, False, False)],
)
def test_exempt_blocks_are_followed_only_if_they_are_few_and_could_be_marked(
    count, marks_automatically, is_followed
):
    blocks = [{"type": "text", "text": "a", "cache_span": False}] * count
    fenced = anthropic.FencedRequest(request_of(blocks), marks_automatically)
    assert (fenced.has_parts, fenced.marks_automatically) == (is_followed, is_followed)


def test_the_blocks_of_a_request_share_their_spelling_checks(monkeypatch):
    checked = []
    monkeypatch.setattr(ignored, "_meant", checked.append)
    anthropic.FencedRequest(request_of([{f"key_{number}": 1} for number in range(2000)]), False)
    assert 0 < len(checked) <= 2 * ignored.MAX_SPELLING_CHECKS
