from vllm_patches.spans.fallbacks import IgnoredMarker
from vllm_patches.spans.prompt import ignored


def test_a_marker_inside_an_images_own_object_is_reported():
    part = {"type": "image_url", "image_url": {"url": "data:", "cache_span": True}}
    (found,) = ignored.in_messages([{"role": "user", "content": [part]}])
    assert found.kind is IgnoredMarker.UNKNOWN_KEY
    assert "messages[0].content.image_url" in found.detail
