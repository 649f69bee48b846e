"""A guard on a private method checks its parameters, and not only its name."""

from typing import Protocol

import pytest

from vllm_patches.spans.interfaces import missing_attributes


class Exact(Protocol):
    def _free(self, chunk, /): ...


class Open(Protocol):
    def _free(self, chunk, *args, **kwargs): ...


@pytest.mark.parametrize(
    ("protocol", "method", "now"),
    [
        (Exact, lambda self, key, chunk: None, "key, chunk"),
        (Exact, lambda self, chunk, key: None, "chunk, key"),
        (Exact, lambda self, chunk, *, key: None, "chunk, key"),
        (Exact, lambda self, block: None, "block"),
        (Exact, lambda self: None, ""),
        (Open, lambda self, key, chunk: None, "key, chunk"),
        (Exact, lambda self, chunk, key=None: None, None),
        (Exact, lambda *args, **kwargs: None, None),
        (Open, lambda self, chunk, key: None, None),
    ],
)
def test_a_method_that_our_call_no_longer_fits_counts_as_missing(protocol, method, now):
    tier = type("Tier", (), {"_free": method})()
    expected = [] if now is None else [f"Tier._free(chunk), which has become ({now})"]
    assert missing_attributes((protocol, tier)) == expected
