"""`add`, `list` and `remove`. Tables go to standard output, and all else to standard error.

Each returns whether it did all that it was asked to.
"""

import json
import re
import sys
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import quote

from tqdm import tqdm

from vllm_patches.cli.connection import GIVE_VLLMS_ADDRESS, Connection
from vllm_patches.cli.problem import Problem
from vllm_patches.cli.spans.files import Corpus, Document
from vllm_patches.records import Unreadable
from vllm_patches.spans.features.library.documents import MAX_BODY_BYTES
from vllm_patches.spans.planning.costs import MIN_SPLICED_TOKENS

_PATH = "/v1/spans"
# Small enough for the bar to move, and for a busy server to answer in time.
_BATCH_DOCUMENTS, _BATCH_CHARACTERS = 64, 32_000
_BAR = "[{bar:30}] {n}/{total} documents"
# Fixed widths, since `add` prints each row before it knows the next.
_ROW = "{:<37}  {:>7}  {:<12}  {:<6}  {:>6}  {}"
_HEADINGS = ("ID", "TOKENS", "PLACE", "PINNED", "HITS")
_NO_ROUTES = f"The server has no {_PATH}. Start it with VLLM_PATCHES_SPAN_CACHE=1 and VLLM_V1_SPANS_ROUTES=1."


def add(connection: Connection, documents: Corpus, pin: bool, salt: str | None) -> bool:
    ids: set[str] = set()
    num_tried = num_stored = 0
    verb, stopped_at = "stored and pinned" if pin else "stored", ""
    try:
        with _progress_bar(len(documents)) as bar:
            for batch in _batches(documents):
                stopped_at = f" It stopped at {batch[0].origin}."
                for document, span in _store(connection, batch, pin, salt):
                    if not ids:
                        tqdm.write(_ROW.format(*_HEADINGS, "FROM"))
                    ids.add(span["id"])
                    num_stored += 1
                    _show_stored(document, span)
                num_tried += len(batch)
                bar.update(len(batch))
                stopped_at = f" It stopped after {batch[-1].origin}."
    # A file is unreadable here only if it has changed since it was checked.
    except (Problem, Unreadable, KeyboardInterrupt):
        kept = ", and stay so" if num_stored else ""
        say(f"{num_stored} of {len(documents)} documents were {verb}{kept}.{stopped_at}")
        raise
    say(f"{num_stored} of {len(documents)} documents were {verb}.")
    if ids and not pin and (gone := ids - {span["id"] for span in _list(connection, salt)}):
        say(f"{len(gone)} of them have been evicted since. To keep more, use --kv-offloading-size or --pin.")
    return num_stored == num_tried == len(documents)


def show(connection: Connection, salt: str | None) -> bool:
    spans = _list(connection, salt)
    print(_ROW.format(*_HEADINGS, "").rstrip(), *map(_row, spans), sep="\n")
    return True


def remove(connection: Connection, ids: Sequence[str]) -> bool:
    num_removed = 0
    for span_id in ids:
        # A proxy or the server would take these for another path, and answer that there is no such route.
        if "/" in span_id or not span_id.strip("."):
            say(
                f"'{span_id}' is not a span's id. Give one from the ID column of `spans add` or `spans list`."
            )
            continue
        try:
            answer = connection.call("DELETE", f"{_PATH}/{quote(span_id, safe='')}")
        except Problem as problem:
            if problem.status != 404 or "no span" not in problem.cause:
                raise
            say(f"The server knows no span {span_id}.")
            continue
        _check(answer, ("removed_from", "left_in", "in_use"))
        parts = [f"removed from {', '.join(answer['removed_from']) or 'no tier'}"]
        if answer["left_in"]:
            parts.append(f"left in {', '.join(answer['left_in'])}")
        if answer["in_use"]:
            parts.append(f"its blocks go once the requests that use it have ended ({answer['in_use']} now)")
        print(_escaped(f"{span_id}: {'; '.join(parts)}"))
        num_removed += 1
    return num_removed == len(ids)


def say(text: str) -> None:
    tqdm.write(f"vllm-patches spans: {_escaped(text)}", file=sys.stderr)


def explain(problem: Problem) -> str:
    if problem.status in (404, 405):
        return _NO_ROUTES
    # The routes' own errors say what to do.
    has_own_remedy = problem.status is not None and problem.status >= 400 and problem.status not in (401, 403)
    return problem.cause if has_own_remedy else f"{problem.cause} {problem.remedy}"


def _escaped(text: str) -> str:
    """A file's name may hold a line break, a terminal's escape sequence, or bytes that are not UTF-8."""
    return "".join(c if c.isprintable() or unicodedata.category(c) == "Zs" else ascii(c)[1:-1] for c in text)


def _batches(documents: Iterable[Document]) -> Iterator[list[Document]]:
    batch: list[Document] = []
    for document in documents:
        num_characters = sum(len(one.text) for one in (*batch, document))
        if batch and (len(batch) == _BATCH_DOCUMENTS or num_characters > _BATCH_CHARACTERS):
            yield batch
            batch = []
        batch.append(document)
    if batch:
        yield batch


def _store(
    connection: Connection, documents: Sequence[Document], pin: bool, salt: str | None
) -> list[tuple[Document, dict[str, Any]]]:
    """The server refuses a whole call for one bad document, so the call is made again without that one."""
    left = list(documents)
    while left:
        body = {"documents": [document.text for document in left], "pin": pin, "cache_salt": salt}
        # A document this large is alone in its batch.
        if len(left[0].text) > _BATCH_CHARACTERS and len(json.dumps(body)) > MAX_BODY_BYTES:
            say(f"not stored: {left[0].origin} is over the {MAX_BODY_BYTES >> 20} MiB that a call may have.")
            break
        try:
            return list(zip(left, _spans_in(connection.call("POST", _PATH, body)), strict=True))
        except Problem as problem:
            refused = re.search(r"documents\[(\d+)\] (.*)", problem.cause)
            if problem.status != 400 or not refused:
                raise
            say(f"not stored: {left.pop(int(refused[1])).origin} {refused[2]}")
    return []


def _list(connection: Connection, salt: str | None) -> list[dict[str, Any]]:
    headers = {} if salt is None else {"X-Cache-Salt": quote(salt, safe="")}
    return _spans_in(connection.call("GET", _PATH, headers=headers))


def _spans_in(answer: Any) -> list[dict[str, Any]]:
    _check(answer, ("data",))
    for span in answer["data"]:
        _check(span, ("id", "tokens", "place", "pinned", "hits"))
    return answer["data"]


def _check(answer: object, keys: Sequence[str]) -> None:
    if not (isinstance(answer, dict) and all(answer.get(key) is not None for key in keys)):
        raise Problem(f"{_PATH} did not answer as the span cache does.", GIVE_VLLMS_ADDRESS)


def _row(span: dict[str, Any], origin: str = "") -> str:
    place, pinned = ",".join(span["place"]) or "-", "yes" if span["pinned"] else "no"
    return _escaped(_ROW.format(span["id"], span["tokens"], place, pinned, span["hits"], origin)).rstrip()


def _show_stored(document: Document, span: dict[str, Any]) -> None:
    tqdm.write(_row(span, document.origin))
    sys.stdout.flush()
    if span["tokens"] < MIN_SPLICED_TOKENS:
        say(f"{document.origin} is too short to be spliced, so requests will compute it anyway.")


def _progress_bar(total: int) -> tqdm:
    # With `disable=None`, only a terminal gets it.
    return tqdm(total=total, bar_format=_BAR, ascii=" #", mininterval=0, leave=False, disable=None)
