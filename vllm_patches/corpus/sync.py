"""Making a server's documents match some files. Its labels say which files each came from."""

import os
from collections.abc import Callable, Iterable, Sequence
from http import HTTPStatus
from pathlib import Path, PurePath
from typing import NamedTuple

from vllm_patches.corpus.client import Client, Span, batches
from vllm_patches.corpus.files import Corpus, Document
from vllm_patches.problem import Problem
from vllm_patches.records import escaped
from vllm_patches.spans.features.library.documents import digest


class Key(NamedTuple):
    """A document within a file may move without being another."""

    file: str
    digest: str


class Changes(NamedTuple):
    """`wanted` tells of each document to store whether to pin it."""

    wanted: dict[Key, bool]
    gone: dict[Key, Span]
    num_unchanged: int


def changes(listed: Iterable[Span], found: Iterable[Key], paths: Sequence[Path], pin: bool) -> Changes:
    """Only what was synced from within `paths` can go. What replaces a pinned document is pinned."""
    roots = [escaped(os.path.abspath(path)) for path in paths]
    held = {
        Key(label["synced_from"], label["digest"]): span
        for span in listed
        for label in span.get("labels", ())
        if label["synced_from"] and any(map(PurePath(label["synced_from"]).is_relative_to, roots))
    }
    keys = dict.fromkeys(found)
    gone = {key: span for key, span in held.items() if key not in keys}
    had_pins = {key.file for key, span in gone.items() if span["pinned"]}
    wanted = {
        key: pin or key.file in had_pins
        for key in keys
        if key not in held or (pin and not held[key]["pinned"])
    }
    return Changes(wanted, gone, len(keys) - len(wanted))


def sync(
    client: Client,
    corpus: Corpus,
    pin: bool,
    show: Callable[[Document, Span], None] = lambda document, span: None,
) -> bool:
    """Returns whether all were stored. New ones come first, so that a moved one is not computed again."""

    def key_of(document: Document) -> Key:
        return Key(escaped(document.file), digest(document.text, client.salt))

    wanted, gone, num_unchanged = changes(client.listed(), map(key_of, corpus), corpus.paths, pin)
    num_wanted, stored = len(wanted), {}
    for pins in sorted(set(wanted.values())):
        for batch in batches(one for one in corpus if wanted.get(key_of(one)) is pins):
            for document, span in _store(client, batch, pins, gone):
                stored[key_of(document)] = span["id"]
                show(document, span)
    # Texts that differ can have the same tokens. The new label has then replaced the old.
    renewed = {(key.file, span_id) for key, span_id in stored.items()}
    for key, span in gone.items():
        if (key.file, span["id"]) not in renewed:
            client.remove(span["id"], key.file)
    client.say(
        f"{len(stored)} of {num_wanted} new documents were stored, {len(gone)} removed "
        f"and {num_unchanged} unchanged."
    )
    client.say_if_evicted(set(stored.values()))
    return len(stored) >= num_wanted


def _store(
    client: Client, batch: Sequence[Document], pin: bool, gone: dict[Key, Span]
) -> list[tuple[Document, Span]]:
    try:
        return client.store(batch, pin, is_synced=True)
    except Problem as problem:
        if problem.status != HTTPStatus.CONFLICT:
            raise
    # The old pins and the new ones do not fit together.
    for span in gone.values():
        if span["pinned"] and all(Key(one["synced_from"], one["digest"]) in gone for one in span["labels"]):
            client.unpin(span["id"])
    return client.store(batch, pin, is_synced=True)
