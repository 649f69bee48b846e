"""The command's actions. Tables go to standard output, and all else to standard error.

Each returns whether it did all that it was asked to.
"""

import json
import sys
import time
from collections.abc import Callable, Sequence

from tqdm import tqdm

from vllm_patches.corpus import sync as syncing
from vllm_patches.corpus.client import PATH, Client, Span, batches
from vllm_patches.corpus.files import Corpus, Document
from vllm_patches.problem import Problem
from vllm_patches.records import Unreadable, escaped
from vllm_patches.spans.features.library import ADMIN_KEY

_BAR = "[{bar:30}] {n}/{total} documents"
# Fixed widths, since `add` prints each row before it knows the next.
_ROW = "{:<37}  {:>7}  {:<12}  {:<6}  {:>6}  {:<17}  {}"
_HEADINGS = _ROW.format("ID", "TOKENS", "PLACE", "PINNED", "HITS", "LAST USED", "NAME")
_NO_ROUTES = f"The server has no {PATH}. Start it with VLLM_PATCHES_SPAN_CACHE=1 and VLLM_V1_SPANS_ROUTES=1."


def add(client: Client, documents: Corpus, pin: bool) -> bool:
    table, verb, stopped_at = _Table(), "stored and pinned" if pin else "stored", ""
    try:
        with _progress_bar(len(documents)) as bar:
            for batch in batches(documents):
                stopped_at = f" It stopped at {batch[0].origin}."
                for document, span in client.store(batch, pin):
                    table.add(document, span)
                bar.update(len(batch))
                stopped_at = f" It stopped after {batch[-1].origin}."
    # A file is unreadable here only if it has changed since it was checked.
    except (Problem, Unreadable, KeyboardInterrupt):
        kept = ", and stay so" if table.ids else ""
        say(f"{len(table.ids)} of {len(documents)} documents were {verb}{kept}.{stopped_at}")
        raise
    say(f"{len(table.ids)} of {len(documents)} documents were {verb}.")
    if not pin:
        client.say_if_evicted(set(table.ids))
    return len(table.ids) == len(documents)


def sync(client: Client, documents: Corpus, pin: bool) -> bool:
    return syncing.sync(client, documents, pin, _Table().add)


def show(client: Client, as_json: bool) -> bool:
    spans = client.listed()
    print(*[json.dumps(spans, indent=2)] if as_json else [_HEADINGS, *map(_row, spans)], sep="\n")
    return True


def remove(client: Client, ids: Sequence[str]) -> bool:
    def one(span_id: str) -> str:
        if (answer := client.remove(span_id)) is None:
            return ""
        parts = [f"removed from {', '.join(answer['removed_from']) or 'no tier'}"]
        if answer["left_in"]:
            parts.append(f"left in {', '.join(answer['left_in'])}")
        if answer["in_use"]:
            parts.append(f"its blocks go once the requests that use it have ended ({answer['in_use']} now)")
        return "; ".join(parts)

    return _for_each(ids, one)


def unpin(client: Client, ids: Sequence[str]) -> bool:
    return _for_each(ids, lambda span_id: "not pinned" * client.unpin(span_id))


def say(text: str) -> None:
    tqdm.write(f"vllm-patches spans: {escaped(text)}", file=sys.stderr)


def explain(problem: Problem) -> str:
    if problem.status in (404, 405):
        return _NO_ROUTES
    if problem.status == 403:
        return f"{problem.cause} Pass the admin's key as --api-key, or set {ADMIN_KEY.name}."
    if problem.status == 401:
        return f"{problem.cause} {problem.remedy} If it has {ADMIN_KEY.name}, only that key will do."
    # The routes' own errors say what to do.
    return problem.cause if (problem.status or 0) >= 400 else f"{problem.cause} {problem.remedy}"


def _for_each(ids: Sequence[str], act: Callable[[str], str]) -> bool:
    """`act` tells what it did, or nothing if the span is unknown."""
    num_done = 0
    for span_id in ids:
        # A proxy or the server would take these for another path, and answer that there is no such route.
        if "/" in span_id or not span_id.strip("."):
            say(
                f"'{span_id}' is not a span's id. Give one from the ID column of `spans add` or `spans list`."
            )
        elif done := act(span_id):
            print(escaped(f"{span_id}: {done}"))
            num_done += 1
        else:
            say(f"The server knows no span {span_id}.")
    return num_done == len(ids)


class _Table:
    def __init__(self) -> None:
        self.ids: list[str] = []

    def add(self, document: Document, span: Span) -> None:
        if not self.ids:
            tqdm.write(_HEADINGS)
        self.ids.append(span["id"])
        tqdm.write(_row(span | {"name": document.origin}))
        sys.stdout.flush()


def _row(span: Span) -> str:
    place, pinned = ",".join(span["place"]) or "-", "yes" if span["pinned"] else "no"
    used = time.strftime("%Y-%m-%dT%H:%MZ", time.gmtime(span["last_used"])) if span.get("last_used") else "-"
    return escaped(
        _ROW.format(span["id"], span["tokens"], place, pinned, span["hits"], used, span.get("name") or "-")
    )


def _progress_bar(total: int) -> tqdm:
    # With `disable=None`, only a terminal gets it.
    return tqdm(total=total, bar_format=_BAR, ascii=" #", mininterval=0, leave=False, disable=None)
