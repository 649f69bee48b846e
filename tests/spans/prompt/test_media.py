"""Spans follow their text when a prompt's images are expanded."""

import pytest

from vllm_patches.spans.fallbacks import FallbackReason
from vllm_patches.spans.prompt import media
from vllm_patches.spans.prompt.markers import Marked, Markers

IMAGE, DOCUMENT = 5, [20, 21, 22]
SENT = [10, IMAGE, *DOCUMENT, IMAGE, *DOCUMENT, 11]
EXPANDED = [10, 3, IMAGE, IMAGE, 4, *DOCUMENT, 3, IMAGE, IMAGE, IMAGE, 4, *DOCUMENT, 11]


@pytest.mark.parametrize(
    ("sent", "expanded"),
    [([(2, 5)], [(5, 8)]), ([(6, 9)], [(13, 16)]), ([(2, 5), (6, 8), (8, 10)], [(5, 8), (13, 15), (15, 17)])],
)
def test_indices_find_the_marked_appearance_of_a_text_that_is_there_twice(sent, expanded):
    found = media.follow_indices(Markers([Marked(*span) for span in sent], gap_length=7), SENT, EXPANDED)
    assert found == Markers([Marked(*span) for span in expanded], gap_length=7)


@pytest.mark.parametrize(("span", "sent"), [(Marked(2, 9), SENT), (Marked(2, 5), None)])
def test_a_span_around_an_image_or_an_index_into_text_runs_exactly(span, sent):
    assert media.follow_indices(Markers([span]), sent, EXPANDED).fallback is FallbackReason.MULTIMODAL


def test_a_gap_length_alone_is_kept_for_the_marked_parts_of_a_chat():
    assert media.follow_indices(Markers(gap_length=7), None, EXPANDED) == Markers(gap_length=7)


def test_the_second_rendering_of_a_chat_has_its_text_and_no_image():
    text = {"type": "text", "text": "one"}
    message = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:"}}, text, "two"]}
    assert media.text_only(message) == {"role": "user", "content": [text, "two"]}
    assert len(message["content"]) == 3
