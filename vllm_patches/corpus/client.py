"""The calls to `/v1/spans`."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import quote

from vllm_patches.corpus.files import Document, Say
from vllm_patches.problem import GIVE_VLLMS_ADDRESS, Problem
from vllm_patches.records import escaped
from vllm_patches.spans.features.library.documents import MAX_BODY_BYTES
from vllm_patches.spans.planning.costs import MIN_SPLICED_TOKENS

PATH = "/v1/spans"
# Small enough for the bar to move, and for a busy server to answer in time.
_BATCH_DOCUMENTS, _BATCH_CHARACTERS = 64, 32_000

Span = dict[str, Any]


class Client:
    """`call` is `Connection.call`, or like it."""

    def __init__(self, call: Callable[..., Any], salt: str | None, say: Say) -> None:
        self._call, self.salt, self.say = call, salt, say

    def store(
        self, documents: Sequence[Document], pin: bool, is_synced: bool = False
    ) -> list[tuple[Document, Span]]:
        """The server refuses a whole call for one bad document, so it is made again without that one."""
        left = list(documents)
        while left:
            body: dict[str, object] = {
                "documents": [one.text for one in left],
                "pin": pin,
                "cache_salt": self.salt,
            }
            body["names"] = [escaped(one.origin) for one in left]
            if is_synced:
                body["synced_from"] = [escaped(one.file) for one in left]
            # A document this large is alone in its batch.
            if len(left[0].text) > _BATCH_CHARACTERS and len(json.dumps(body)) > MAX_BODY_BYTES:
                self.say(f"not stored: {left[0].origin} is over the {MAX_BODY_BYTES >> 20} MiB of a call.")
                break
            try:
                stored = list(zip(left, _spans_in(self._call("POST", PATH, body)), strict=True))
            except Problem as problem:
                refused = re.search(r"documents\[(\d+)\] (.*)", problem.cause)
                if problem.status != 400 or not refused:
                    raise
                self.say(f"not stored: {left.pop(int(refused[1])).origin} {refused[2]}")
                continue
            for document in (document for document, span in stored if span["tokens"] < MIN_SPLICED_TOKENS):
                self.say(f"{document.origin} is too short to be spliced, so requests will compute it anyway.")
            return stored
        return []

    def listed(self) -> list[Span]:
        headers = {} if self.salt is None else {"X-Cache-Salt": quote(self.salt, safe="")}
        return _spans_in(self._call("GET", PATH, headers=headers))

    def remove(self, span_id: str, synced_from: str = "") -> dict[str, Any] | None:
        """None if the server knows no such span."""
        query = synced_from and f"?synced_from={quote(synced_from, safe='')}"
        return self._delete(span_id, query, ("removed_from", "left_in", "in_use"))

    def unpin(self, span_id: str) -> bool:
        return self._delete(span_id, "/pin", ("pinned",)) is not None

    def say_if_evicted(self, ids: set[str]) -> None:
        if ids and (gone := ids - {span["id"] for span in self.listed()}):
            self.say(
                f"{len(gone)} of them have been evicted since. Keep more with --kv-offloading-size or --pin."
            )

    def _delete(self, span_id: str, ending: str, keys: Sequence[str]) -> dict[str, Any] | None:
        try:
            answer = self._call("DELETE", f"{PATH}/{quote(span_id, safe='')}{ending}")
        except Problem as problem:
            if problem.status != 404 or "no span" not in problem.cause:
                raise
            return None
        _check(answer, keys)
        return answer


def batches(documents: Iterable[Document]) -> Iterator[list[Document]]:
    batch: list[Document] = []
    for document in documents:
        num_characters = sum(len(one.text) for one in (*batch, document))
        if batch and (len(batch) == _BATCH_DOCUMENTS or num_characters > _BATCH_CHARACTERS):
            yield batch
            batch = []
        batch.append(document)
    if batch:
        yield batch


def _spans_in(answer: Any) -> list[Span]:
    _check(answer, ("data",))
    for span in answer["data"]:
        _check(span, ("id", "tokens", "place", "pinned", "hits"))
    return answer["data"]


def _check(answer: object, keys: Sequence[str]) -> None:
    if not (isinstance(answer, dict) and all(answer.get(key) is not None for key in keys)):
        raise Problem(f"{PATH} did not answer as the span cache does.", GIVE_VLLMS_ADDRESS)
