"""Each request goes to the server three times, under three salts: with spans, and twice without."""

import hashlib
import json
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from tqdm import tqdm

from vllm_patches.cli.connection import Connection
from vllm_patches.cli.doctor.server import base_model, expecting_vllm, new_salt
from vllm_patches.problem import Problem
from vllm_patches.spans.prompt import markers
from vllm_patches.traffic import log
from vllm_patches.traffic.log import Line, Skipped

_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_DROPPED = (*_LIMITS, "stream", "stream_options", "n", "best_of", "min_tokens", "background", "store")


class Reply(NamedTuple):
    """`outcome` is the `span_cache` of its usage, if the server gives that."""

    seconds: float
    answer: str
    outcome: dict[str, Any] | None


class Comparison(NamedTuple):
    line: int
    spliced: Reply
    exact: Reply
    exact_again: Reply


def compare(
    connection: Connection, lines: Sequence[Line], max_tokens: int, skipped: Skipped
) -> list[Comparison]:
    (model, _), salts, found = base_model(connection), [new_salt() for _ in range(3)], []
    # A request for an adapter goes to it. Any other name is taken for this server's model.
    served = [card.get("id") for card in connection.get_json("/v1/models")["data"]]
    for line in tqdm(lines, "replaying", unit=" requests", leave=False, disable=None):
        if line.body.get("previous_response_id"):
            skipped.add(line.number, "continues a stored response")
            continue
        line.body["model"] = line.body["model"] if line.body.get("model") in served else model
        try:
            replies = [_ask(connection, line, salt, salt is salts[0], max_tokens) for salt in salts]
        except Problem as problem:
            if problem.status not in (400, 404, 413, 422):
                raise
            skipped.add(line.number, f"is refused by the server ({problem.cause})")
        else:
            found.append(Comparison(line.number, *replies))
    return found


def _ask(connection: Connection, line: Line, salt: str, has_spans: bool, max_tokens: int) -> Reply:
    """The first call is timed. The second finds its prompt cached, and so reads the same KV."""
    body = {key: value for key, value in line.body.items() if key not in _DROPPED} | {"temperature": 0}
    body["cache_salt"] = salt + hashlib.sha256(ascii(body.get("cache_salt")).encode()).hexdigest()[:16]
    if not has_spans:
        given = body.get("vllm_xargs")
        body["vllm_xargs"] = (given if isinstance(given, dict) else {}) | {markers.SWITCH: False}
    limits = [one for key in _LIMITS if isinstance(one := line.body.get(key), int)]
    key, started = "max_output_tokens" if line.path == log.RESPONSES else "max_tokens", time.perf_counter()
    first = connection.call("POST", line.path, body | {key: 1})
    seconds = time.perf_counter() - started
    whole = connection.call("POST", line.path, body | {key: min([max_tokens, *limits])})
    with expecting_vllm(line.path):
        usage = first["usage"]
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or usage
        return Reply(seconds, _text(whole), details.get("span_cache"))


def _text(reply: Any) -> str:
    """What it says, thinks and calls, without the ids that differ each time."""
    left, pieces = [reply.get(key) for key in ("choices", "output", "content")], []
    while left:
        if isinstance(one := left.pop(0), list):
            left[:0] = one
        elif isinstance(one, str):
            pieces.append(one)
        elif isinstance(one, dict):
            keys = (
                "message",
                "reasoning",
                "thinking",
                "content",
                "text",
                "tool_calls",
                "function",
                "name",
                "arguments",
            )
            left[:0] = [*map(one.get, keys), json.dumps(one["input"]) if "input" in one else None]
    return " ".join(pieces)
