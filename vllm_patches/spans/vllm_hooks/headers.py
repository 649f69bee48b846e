"""Messages between the front end and the engine, in the trace headers of requests and outputs.

vLLM's messages take no new fields. But an engine copies a request's trace headers to its outputs, and every
front end ignores the headers that it does not know. So either side may run without the span cache.
"""

import json
from collections.abc import Mapping
from typing import Protocol

# The front end sets this on a request with spans. An engine with the span cache removes it.
UNREAD_SPANS = "vllm-patches-unread-spans"
# The engine's counts since it last sent any, as JSON.
_COUNTS = "vllm-patches-span-counts"
# Among counts that came on an output of their own, because no request had one.
NO_REQUEST_OUTPUTS = "no_request_outputs"


class HasHeaders(Protocol):
    trace_headers: Mapping[str, str] | None


def put(message: HasHeaders, name: str, value: str = "1") -> None:
    message.trace_headers = {**(message.trace_headers or {}), name: value}


def take(message: HasHeaders, name: str) -> str | None:
    headers = message.trace_headers
    if not headers or name not in headers:
        return None
    message.trace_headers = {key: value for key, value in headers.items() if key != name} or None
    return headers[name]


def put_counts(message: HasHeaders, counts: Mapping[str, int]) -> None:
    put(message, _COUNTS, json.dumps(counts))


def take_counts(message: HasHeaders) -> dict[str, int]:
    return json.loads(take(message, _COUNTS) or "{}")
