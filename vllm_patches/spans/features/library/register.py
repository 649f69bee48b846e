"""The catalogue as it outlasts a restart, and as the engines on one folder share it.

This is a stored format, which docs/library.md describes. Each method waits for the disk.
"""

import functools
import itertools
import time
from array import array
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from sqlite3 import Connection
from typing import NamedTuple

from vllm_patches.spans.hooks.engine.database import Database
from vllm_patches.spans.planning.keys import digest_of

FILE_NAME = "span-catalogue.sqlite3"
_SCHEMA = (
    "CREATE TABLE documents (id TEXT PRIMARY KEY, owner BLOB, length INTEGER, last_used REAL, "
    "removed REAL DEFAULT 0, pinned INTEGER DEFAULT 0, taught INTEGER DEFAULT 0, tokens BLOB, salt TEXT, "
    "revision INTEGER)",
    "CREATE INDEX documents_by_owner ON documents (owner, id)",
    "CREATE INDEX documents_by_revision ON documents (revision)",
    "CREATE TABLE copies (id TEXT, model BLOB, first BLOB, keys BLOB, PRIMARY KEY (id, model))",
    "CREATE INDEX copies_by_first ON copies (first)",
    "CREATE TABLE labels (id TEXT, synced_from TEXT, name TEXT, digest TEXT, PRIMARY KEY (id, synced_from))",
    "CREATE TABLE revisions AS SELECT 0 AS latest",
)
_STATE = "SELECT id, pinned, taught, removed, tokens, salt, last_used, revision FROM documents"
# A use from before a removal must not undo it.
_USE = (
    "INSERT INTO documents (id, owner, length, last_used) VALUES (?, ?, ?, ?) "
    "ON CONFLICT (id) DO UPDATE SET owner = excluded.owner, length = excluded.length, "
    "last_used = max(last_used, excluded.last_used)"
)


class Label(NamedTuple):
    """`synced_from` and `digest` are empty unless `spans sync` looks after the document."""

    name: str = ""
    synced_from: str = ""
    digest: str = ""


class Use(NamedTuple):
    """`keys` are those of its files under the weights `model`. Without a folder there are none."""

    id: str
    salt: str | None
    length: int
    time: float
    model: bytes = b""
    keys: Sequence[bytes] = ()


class Addition(NamedTuple):
    use: Use
    tokens: Sequence[int]
    label: Label


class State(NamedTuple):
    """What every engine is to know. `tokens` and `salt` are kept only while it is pinned or taught."""

    id: str
    pinned: bool
    taught: bool
    removed: float
    tokens: Sequence[int]
    salt: str | None
    last_used: float
    revision: int


class Listed(NamedTuple):
    id: str
    length: int
    last_used: float
    keys: Sequence[bytes]
    labels: list[Label]


class Register:
    """Without a `home` it lasts as long as the engine."""

    def __init__(self, home: Path | None) -> None:
        self._database = Database(home and home / FILE_NAME, _SCHEMA, ["secure_delete = ON"])

    def used(self, uses: Sequence[Use]) -> None:
        self._database.write(functools.partial(_enter_uses, uses))

    def added(self, additions: Sequence[Addition], pin: bool, teach: bool) -> None:
        def work(connection: Connection) -> None:
            _enter_uses([one.use for one in additions], connection)
            for use, tokens, label in additions:
                _revise(connection, use.id, "pinned = pinned OR ?, taught = taught OR ?", pin, teach)
                if pin or teach:
                    values = [array("i", tokens).tobytes(), use.salt, use.id]
                    connection.execute("UPDATE documents SET tokens = ?, salt = ? WHERE id = ?", values)
                # A call without a name leaves the earlier one.
                verb = "REPLACE" if label.name else "INSERT OR IGNORE"
                values = [use.id, label.synced_from, label.name, label.digest]
                connection.execute(f"{verb} INTO labels VALUES (?, ?, ?, ?)", values)

        self._database.write(work)

    def unpinned(self, span_id: str) -> bool:
        """Returns whether the document is known."""

        def work(connection: Connection) -> bool:
            kept = "tokens = CASE WHEN taught THEN tokens END, salt = CASE WHEN taught THEN salt END"
            _revise(connection, span_id, f"pinned = 0, {kept}")
            return _is_known(connection, span_id)

        return self._database.write(work)

    def unlabelled(self, span_id: str, synced_from: str) -> bool:
        """Returns whether the document has another label. The last one goes with the document."""

        def work(connection: Connection) -> bool:
            where, values = "FROM labels WHERE id = ? AND synced_from", [span_id, synced_from]
            has_another = bool(connection.execute(f"SELECT 1 {where} != ?", values).fetchone())
            if has_another:
                connection.execute(f"DELETE {where} = ?", values)
            return has_another

        return self._database.write(work)

    def removed(self, span_id: str, when: float, is_known_here: bool) -> bool:
        """Returns whether the document was known. Its row stays for a while, to tell other engines."""

        def work(connection: Connection) -> bool:
            if not (is_known_here or _is_known(connection, span_id)):
                return False
            connection.execute("INSERT OR IGNORE INTO documents (id, last_used) VALUES (?, 0)", [span_id])
            cleared = "pinned = 0, taught = 0, tokens = NULL, salt = NULL, last_used = 0"
            _revise(connection, span_id, f"removed = ?, {cleared}", when)
            connection.execute("DELETE FROM labels WHERE id = ?", [span_id])
            return True

        return self._database.write(work)

    def copies_of(self, span_id: str) -> list[list[bytes]]:
        return self._keys("SELECT first, keys FROM copies WHERE id = ?", span_id)

    def others_that_begin_with(self, key: bytes, span_id: str) -> list[list[bytes]]:
        query = "SELECT first, keys FROM copies JOIN documents USING (id) "
        return self._keys(f"{query} WHERE first = ? AND id != ? AND last_used > removed", key, span_id)

    def forget_copies(self, span_id: str) -> None:
        self._database.write(lambda one: one.execute("DELETE FROM copies WHERE id = ?", [span_id]).rowcount)

    def page(self, salt: str | None, after: str, last: str, count: int, model: bytes) -> list[Listed]:
        """Up to the id `last`, if there is one."""
        query = (
            "SELECT id FROM documents WHERE owner = ? AND id > ? AND id <= ? AND last_used > removed "
            "ORDER BY id LIMIT ?"
        )

        def work(connection: Connection) -> list[Listed]:
            ids = connection.execute(query, [_owner(salt), after, last or "\U0010ffff", count]).fetchall()
            return [_listed(connection, span_id, model) for (span_id,) in ids]

        return self._database.read(work)

    def find(self, ids: Iterable[str], model: bytes) -> list[Listed]:
        return self._database.read(
            lambda one: [_listed(one, each, model) for each in ids if _is_known(one, each)]
        )

    def at_start(self, max_taught_tokens: int) -> tuple[int, list[State]]:
        """The latest revision, and the pinned documents and those taught ones that were used last."""

        def work(connection: Connection) -> tuple[int, list[State]]:
            found, room = (
                list(map(_state, connection.execute(f"{_STATE} WHERE pinned ORDER BY revision"))),
                max_taught_tokens,
            )
            query = "SELECT id, length FROM documents WHERE taught AND NOT pinned ORDER BY last_used DESC"
            taught: list[State] = []
            for span_id, length in connection.execute(query).fetchall():
                if (room := room - length) < 0:
                    break
                taught += map(_state, connection.execute(f"{_STATE} WHERE id = ?", [span_id]))
            return _latest(connection), [*reversed(taught), *found]

        return self._database.read(work)

    def changes(self, revision: int, count: int) -> list[State]:
        """Those after `revision`. A file that was lost and made anew has later revisions than the old one."""
        query = f"{_STATE} WHERE revision > ? ORDER BY revision LIMIT ?"
        return self._database.read(lambda one: list(map(_state, one.execute(query, [revision, count]))))

    def sweep(
        self, after: str, count: int, before: float, is_stored: Callable[[str, list[list[bytes]]], bool]
    ) -> str:
        """Forgets what was last touched `before` and is stored nowhere. Returns the next call's `after`."""
        is_old = "NOT pinned AND max(last_used, removed) < ?"
        query = f"SELECT id, {is_old} FROM documents WHERE id > ? ORDER BY id LIMIT ?"
        rows = self._database.read(lambda one: one.execute(query, [before, after, count]).fetchall())
        gone = [span_id for span_id, old in rows if old and not is_stored(span_id, self.copies_of(span_id))]

        def forget(connection: Connection) -> None:
            for span_id in gone:
                if connection.execute(
                    f"DELETE FROM documents WHERE id = ? AND {is_old}", [span_id, before]
                ).rowcount:
                    for table in ("copies", "labels"):
                        connection.execute(f"DELETE FROM {table} WHERE id = ?", [span_id])

        if gone:
            self._database.write(forget)
        return rows[-1][0] if len(rows) == count else ""

    def _keys(self, query: str, *values: object) -> list[list[bytes]]:
        return self._database.read(lambda one: list(itertools.starmap(_split, one.execute(query, values))))


def _enter_uses(uses: Sequence[Use], connection: Connection) -> None:
    connection.executemany(_USE, [(use.id, _owner(use.salt), use.length, use.time) for use in uses])
    copies = [(use.id, use.model, use.keys[0], b"".join(use.keys)) for use in uses if use.keys]
    connection.executemany("INSERT OR IGNORE INTO copies VALUES (?, ?, ?, ?)", copies)


def _revise(connection: Connection, span_id: str, assignments: str, *values: object) -> None:
    connection.execute("UPDATE revisions SET latest = max(latest + 1, ?)", [time.time_ns() // 1000])
    statement = f"UPDATE documents SET {assignments}, revision = ? WHERE id = ?"
    connection.execute(statement, [*values, _latest(connection), span_id])


def _latest(connection: Connection) -> int:
    return connection.execute("SELECT latest FROM revisions").fetchone()[0]


def _is_known(connection: Connection, span_id: str) -> bool:
    """Also one that was removed, while files of it are left."""
    query = "SELECT 1 FROM documents WHERE id = ? AND last_used > removed "
    query += "UNION SELECT 1 FROM copies WHERE id = ?"
    return bool(connection.execute(query, [span_id, span_id]).fetchone())


def _listed(connection: Connection, span_id: str, model: bytes) -> Listed:
    length, last_used = connection.execute(
        "SELECT length, last_used FROM documents WHERE id = ?", [span_id]
    ).fetchone()
    copy = connection.execute(
        "SELECT first, keys FROM copies WHERE id = ? AND model = ?", [span_id, model]
    ).fetchone()
    labels = connection.execute(
        "SELECT name, synced_from, digest FROM labels WHERE id = ? ORDER BY rowid", [span_id]
    )
    return Listed(
        span_id, length, last_used, _split(*copy) if copy else [], list(itertools.starmap(Label, labels))
    )


def _state(row: tuple[str, int, int, float, bytes | None, str | None, float, int]) -> State:
    span_id, pinned, taught, removed, tokens, salt, last_used, revision = row
    return State(
        span_id, bool(pinned), bool(taught), removed, array("i", tokens or b""), salt, last_used, revision
    )


def _split(first: bytes, keys: bytes) -> list[bytes]:
    return [keys[start : start + len(first)] for start in range(0, len(keys), len(first))]


def _owner(salt: str | None) -> bytes:
    return digest_of(["catalogue", salt or ""])
