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
from vllm_patches.corpus.notices import Notices
from vllm_patches.records import Unreadable

# These are held in memory whole. 16 MiB of text is some 4 million tokens.
MAX_TEXT_SIZE = MAX_LINE_SIZE = 16 << 20
MAX_JSON_SIZE = 128 << 20

_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson", ".jsonlines"}
# Corpora also come with the keys of Pyserini and Haystack.
_TEXT_KEYS = (*records.TEXT_KEYS, "contents", "content")
# What editors and file managers leave in a folder.
_LITTER = (".*", "*~", "~$*", "__macosx", "__pycache__", "thumbs.db", "desktop.ini")

Say = Callable[[str], None]


class Document(NamedTuple):
    """`origin` is its file as it was given, and its place there if the file holds several."""

    origin: str
    text: str
    file: str


class Corpus(contextlib.ExitStack):
    """Documents that have been checked. Iterating reads them again, one at a time."""

    def __init__(self, paths: Sequence[Path], text_key: str | None) -> None:
        super().__init__()
        self.paths, self._text_key = paths, text_key
        self._sources: list[Path | IO[str]] = []
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Document]:
        for source in self._sources:
            if isinstance(source, Path):
                yield from _documents_in(source, self._text_key, lambda what: None)
            else:
                source.seek(0)
                yield from (Document(*json.loads(line)) for line in source)

    def add(self, file: Path, skip: Say, notices: Notices) -> None:
        if file.is_file():
            for document in _documents_in(file, self._text_key, skip):
                self._count += 1
                if document.origin == str(file):
                    notices.look_at(file)
            self._sources.append(file)
            return
        # A pipe can be read only once.
        try:
            copy = self.enter_context(tempfile.TemporaryFile("w+", encoding="ascii"))  # noqa: SIM115
            for document in _documents_in(file, self._text_key, skip):
                print(json.dumps(document), file=copy, flush=True)
                self._count += 1
        except OSError as error:
            raise Unreadable(f"{file}: no temporary copy could be made: {error.strerror}") from None
        self._sources.append(copy)


def read(paths: Sequence[Path], say: Say, exclude: Sequence[str] = (), text_key: str | None = None) -> Corpus:
    """`say` is told of each thing that is left out. Whatever might be a damaged document raises instead."""
    corpus, notices = Corpus(paths, text_key), Notices()

    def skip(what: str) -> None:
        say(f"skipped: {what}")

    with contextlib.ExitStack() as on_error:
        on_error.enter_context(corpus)
        for path in (path for path in paths if not _is_excluded(path, exclude)):
            for file in _files_in(path, exclude, skip) if path.is_dir() else [path]:
                corpus.add(file, skip, notices)
        if not corpus:
            raise Unreadable(f"there is no document in {', '.join(map(str, paths))}")
        on_error.pop_all()
    for notice in notices:
        say(notice)
    return corpus


def _is_excluded(path: Path, patterns: Sequence[str]) -> bool:
    return any(Path(os.path.abspath(path)).match(pattern) for pattern in patterns)


def _files_in(folder: Path, exclude: Sequence[str], skip: Say) -> Iterator[Path]:
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise Unreadable(f"{folder}: {error.strerror}") from None
    for path in (folder / name for name in names):
        if _is_excluded(path, exclude) or any(fnmatch.fnmatch(path.name.lower(), one) for one in _LITTER):
            continue
        if path.is_dir() and not path.is_symlink():
            yield from _files_in(path, exclude, skip)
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


def _documents_in(file: Path, text_key: str | None, skip: Say) -> Iterator[Document]:
    try:
        if file.is_file() and _is_binary(file):
            raise Unreadable("it is a PDF or has NUL bytes; give the plain text that your requests will send")
        with contextlib.closing(records.read_lines(file, MAX_LINE_SIZE + 1)) as lines:
            text_keys = [text_key] if text_key else _TEXT_KEYS
            for place, text in _read_file(file, lines, text_keys, skip):
                yield Document(f"{file}{place and ', '}{place}", text, os.path.abspath(file))
    except Unreadable as error:
        raise Unreadable(f"{file}: {error}") from None
    except RecursionError:
        raise Unreadable(f"{file}: {records.TOO_DEEP}") from None


def _read_file(
    file: Path, lines: Iterator[str], text_keys: Sequence[str], skip: Say
) -> Iterator[tuple[str, str]]:
    """The first line that is not blank tells what kind of file it is."""
    number, first = next(((number, line) for number, line in enumerate(lines, 1) if line.strip()), (0, ""))
    if not first:
        skip(f"{file} is empty")
        return
    # Blank lines are put back, so that the others keep their numbers.
    lines = itertools.chain(itertools.repeat("\n", number - 1), [first], lines)
    suffix, record = file.suffix.lower(), _whole_record(first)
    keys = [*text_keys, *records.DOCUMENTS_KEYS]
    # JSON Lines also come through pipes, and as `.txt`.
    if suffix not in _JSON_SUFFIXES and not (isinstance(record, dict) and records.first_key(record, keys)):
        yield "", _whole(file, lines, MAX_TEXT_SIZE, "a text document", "split it up")
        return
    parsed: Iterable[tuple[str, object]]
    if record is not None or (suffix != ".json" and _is_too_long(first)):
        parsed = _json_lines(lines)
    else:
        remedy = f"JSON Lines may have any size, but line {number} is not a whole record"
        parsed = records.parse(_whole(file, lines, MAX_JSON_SIZE, "a JSON file", remedy))
    for where, one in parsed:
        for place, found in _texts_in(one, where, text_keys):
            if records.is_text(found):
                yield place, found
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


def _texts_in(record: object, where: str, text_keys: Sequence[str]) -> Iterator[tuple[str, str]]:
    keys = [*text_keys, *records.DOCUMENTS_KEYS]
    if isinstance(record, str):
        yield where, record
    elif not isinstance(record, dict):
        raise Unreadable(f'{where} must be a text, or an object with "text"')
    elif text_keys[0] in record and not records.first_key(record, keys):
        # So a table exports an empty cell.
        yield where, ""
    elif not (key := records.first_key(record, keys)):
        remedy = "name the key with --text-key, or leave the file out with --exclude"
        raise Unreadable(f'{where}: "{text_keys[0]}" is missing; {records.keys_found(record)}; {remedy}')
    elif key in text_keys:
        if not isinstance(record[key], str):
            raise Unreadable(f'{where}: "{key}" must be text')
        yield where, record[key]
    elif isinstance(record[key], list):
        for index, item in enumerate(record[key]):
            yield from _texts_in(item, f"{where}, {key}[{index}]", text_keys)
    else:
        raise Unreadable(f'{where}: "{key}" must be a list of texts or of objects with "text"')
