import pytest

from vllm_patches.spans.fallbacks import IgnoredMarker
from vllm_patches.spans.prompt import ignored, responses


def test_a_marker_inside_an_images_own_object_is_reported():
    part = {"type": "image_url", "image_url": {"url": "data:", "cache_span": True}}
    (found,) = ignored.in_messages([{"role": "user", "content": [part]}])
    assert found.kind is IgnoredMarker.UNKNOWN_KEY
    assert "messages[0].content.image_url" in found.detail


KEYS = [{f"key_{number}": 1} for number in range(2000)]
IN_ONE = {key: 1 for one in KEYS for key in one}


@pytest.mark.parametrize(
    "search",
    [
        lambda: ignored.in_keys(IN_ONE, "the request"),
        lambda: ignored.in_messages([{"content": [IN_ONE]}]),
        lambda: ignored.in_messages([{"content": KEYS}]),
        lambda: ignored.in_messages(KEYS),
        lambda: ignored.in_definitions(KEYS, "tools"),
        lambda: responses.ignored_in(KEYS),
    ],
    ids=["request", "one part", "parts", "messages", "tools", "responses"],
)
def test_spelling_checks_are_bounded_however_the_keys_are_spread(monkeypatch, search):
    checked = []
    monkeypatch.setattr(ignored, "_meant", checked.append)
    assert list(search()) == []
    assert 0 < len(checked) <= 64


def test_a_misplaced_key_is_noticed_after_any_number_of_others():
    (found,) = ignored.in_messages([{"content": [IN_ONE | {"span_starts": [1]}]}])
    assert "'span_starts'" in found.detail
