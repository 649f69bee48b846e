"""The documents in text files, JSON and JSON Lines files, and folders of them.

A damaged file must store nothing, and a corpus may be larger than memory. So files are read twice: to check
them all, and then to send them.
"""

import contextlib
import fnmatch
import io
import itertools
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from vllm_patches import records
from vllm_patches.records import Unreadable

# These are held in memory whole. 16 MiB of text is some 4 million tokens.
MAX_TEXT_SIZE = MAX_LINE_SIZE = 16 << 20
MAX_JSON_SIZE = 128 << 20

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


class Corpus:
    """Documents that have been checked. Iterating reads them again, one at a time."""

    def __init__(self) -> None:
        self._sources: list[Path | IO[str]] = []
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Document]:
        for source in self._sources:
            if isinstance(source, Path):
                yield from _documents_in(source, lambda what: None)
            else:
                source.seek(0)
                yield from (Document(*json.loads(line)) for line in source)

    def add(self, file: Path, skip: Skip, copies: contextlib.ExitStack) -> None:
        if file.is_file():
            self._count += sum(1 for _ in _documents_in(file, skip))
            self._sources.append(file)
            return
        # A pipe can be read only once.
        try:
            copy = copies.enter_context(tempfile.TemporaryFile("w+", encoding="ascii"))  # noqa: SIM115
            for document in _documents_in(file, skip):
                print(json.dumps(document), file=copy, flush=True)
                self._count += 1
        except OSError as error:
            raise Unreadable(f"{file}: no temporary copy could be made: {error.strerror}") from None
        self._sources.append(copy)


@contextlib.contextmanager
def read(paths: Sequence[Path], skip: Skip) -> Iterator[Corpus]:
    """`skip` is told of each thing that is left out. Whatever might be a damaged document raises instead."""
    corpus = Corpus()
    with contextlib.ExitStack() as copies:
        for path in paths:
            for file in _files_in(path, skip) if path.is_dir() else [path]:
                corpus.add(file, skip, copies)
        if not corpus:
            raise Unreadable(f"there is no document in {', '.join(map(str, paths))}")
        yield corpus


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


def _documents_in(file: Path, skip: Skip) -> Iterator[Document]:
    try:
        if file.is_file() and _is_binary(file):
            raise Unreadable("it is a PDF or has NUL bytes; give the plain text that your requests will send")
        with contextlib.closing(records.read_lines(file, MAX_LINE_SIZE + 1)) as lines:
            yield from _read_file(file, lines, skip)
    except Unreadable as error:
        raise Unreadable(f"{file}: {error}") from None
    except RecursionError:
        raise Unreadable(f"{file}: {records.TOO_DEEP}") from None


def _read_file(file: Path, lines: Iterator[str], skip: Skip) -> Iterator[Document]:
    """The first line that is not blank tells what kind of file it is."""
    number, first = next(((number, line) for number, line in enumerate(lines, 1) if line.strip()), (0, ""))
    if not first:
        skip(f"{file} is empty")
        return
    # Blank lines are put back, so that the others keep their numbers.
    lines = itertools.chain(itertools.repeat("\n", number - 1), [first], lines)
    suffix, record = file.suffix.lower(), _whole_record(first)
    # JSON Lines also come through pipes, and as `.txt`.
    if suffix not in _JSON_SUFFIXES and not (isinstance(record, dict) and records.first_key(record, _KEYS)):
        yield Document(str(file), _whole(file, lines, MAX_TEXT_SIZE, "a text document", "split it up"))
        return
    parsed: Iterable[tuple[str, object]]
    if record is not None or (suffix != ".json" and _is_too_long(first)):
        parsed = _json_lines(lines)
    else:
        remedy = f"JSON Lines may have any size, but line {number} is not a whole record"
        parsed = records.parse(_whole(file, lines, MAX_JSON_SIZE, "a JSON file", remedy))
    for where, one in parsed:
        for place, found in _texts_in(one, where):
            if records.is_text(found):
                yield Document(f"{file}, {place}", found)
            elif found.strip():
                raise Unreadable(f"{place}: the text has half of a surrogate pair")
            else:
                skip(f"{file}, {place} is empty")


def _whole_record(line: str) -> object:
    """None unless the line could be the first of JSON Lines."""
    try:
        record = None if _is_too_long(line) else json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict | str) else None


def _is_too_long(line: str) -> bool:
    return len(line) - line.endswith("\n") > MAX_LINE_SIZE


def _json_lines(lines: Iterable[str]) -> Iterator[tuple[str, object]]:
    for number, line in enumerate(lines, 1):
        if _is_too_long(line):
            raise Unreadable(
                f"line {number} is over {MAX_LINE_SIZE >> 20} MiB, the limit for a line of JSON Lines"
            )
        if line.strip():
            yield f"line {number}", records.parse_line(line, number)


def _whole(file: Path, lines: Iterable[str], limit: int, kind: str, remedy: str) -> str:
    too_large = Unreadable(f"it is over {limit >> 20} MiB, the limit for {kind}; {remedy}")
    if file.is_file() and file.stat().st_size > limit:
        raise too_large
    # A pipe does not tell its size.
    text = io.StringIO()
    for line in lines:
        text.write(line)
        if text.tell() > limit:
            raise too_large
    return text.getvalue()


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
