"""The documents in text files, JSON and JSON Lines files, and folders of them."""

import fnmatch
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from vllm_patches import records
from vllm_patches.records import Unreadable

_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson", ".jsonlines"}
# Corpora also come with the keys of Pyserini and Haystack.
_TEXT_KEYS = (*records.TEXT_KEYS, "contents", "content")
_KEYS = (*_TEXT_KEYS, *records.DOCUMENTS_KEYS)
# What editors and file managers leave in a folder.
_LITTER = (".*", "*~", "~$*", "__macosx", "__pycache__", "thumbs.db", "desktop.ini")

Skip = Callable[[str], None]


class Document(NamedTuple):
    """`origin` is its file, and its place there if the file holds several."""

    origin: str
    text: str


def read(paths: Sequence[Path], skip: Skip) -> list[Document]:
    """`skip` is told of each thing that is left out. Whatever might be a damaged document raises instead."""
    found: list[Document] = []
    for path in paths:
        for file in _files_in(path, skip) if path.is_dir() else [path]:
            try:
                found += _read_file(file, skip)
            except Unreadable as error:
                raise Unreadable(f"{file}: {error}") from None
    if not found:
        raise Unreadable(f"there is no document in {', '.join(map(str, paths))}")
    return found


def _files_in(folder: Path, skip: Skip) -> Iterator[Path]:
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise Unreadable(f"{folder}: {error.strerror}") from None
    for path in (folder / name for name in names):
        if any(fnmatch.fnmatch(path.name.lower(), pattern) for pattern in _LITTER):
            continue
        if path.is_dir() and not path.is_symlink():
            yield from _files_in(path, skip)
        elif not path.is_file():
            skip(f"{path} is not a plain file")
        elif _is_binary(path):
            skip(f"{path} is not text")
        else:
            yield path


def _is_binary(file: Path) -> bool:
    try:
        with file.open("rb") as opened:
            start = opened.read(8192)
    except OSError:
        # Reading it says why.
        return False
    return start.startswith(b"%PDF-") or "\0" in start.decode(json.detect_encoding(start), "replace")


def _read_file(file: Path, skip: Skip) -> Iterator[Document]:
    # A pipe can be read only once.
    if file.is_file() and _is_binary(file):
        raise Unreadable("it is a PDF or has NUL bytes; give the plain text that your requests will send")
    text = records.read_text(file)
    if not text.strip():
        skip(f"{file} is empty")
    elif file.suffix.lower() not in _JSON_SUFFIXES and not _begins_with_a_record(text):
        yield Document(str(file), re.sub(r"\r\n?", "\n", text))
    else:
        for where, record in records.parse(text):
            for place, found in _texts_in(record, where):
                if records.is_text(found):
                    yield Document(f"{file}, {place}", found)
                elif found.strip():
                    raise Unreadable(f"{place}: the text has half of a surrogate pair")
                else:
                    skip(f"{file}, {place} is empty")


def _begins_with_a_record(text: str) -> bool:
    """JSON Lines also come through pipes, and as `.txt`."""
    try:
        first = json.loads(re.split(r"[\r\n]", text.lstrip(), maxsplit=1)[0])
    except (ValueError, RecursionError):
        return False
    return isinstance(first, dict) and records.first_key(first, _KEYS) is not None


def _texts_in(record: object, where: str) -> Iterator[tuple[str, str]]:
    if isinstance(record, str):
        yield where, record
    elif not isinstance(record, dict):
        raise Unreadable(f'{where} must be a text, or an object with "text"')
    elif "text" in record and not records.first_key(record, _KEYS):
        # So a table exports an empty cell.
        yield where, ""
    elif (key := records.required_key(record, _KEYS, where)) in _TEXT_KEYS:
        if not isinstance(record[key], str):
            raise Unreadable(f'{where}: "{key}" must be text')
        yield where, record[key]
    elif isinstance(record[key], list):
        for index, item in enumerate(record[key]):
            yield from _texts_in(item, f"{where}, {key}[{index}]")
    else:
        raise Unreadable(f'{where}: "{key}" must be a list of texts or of objects with "text"')
