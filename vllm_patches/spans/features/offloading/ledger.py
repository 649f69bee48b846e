"""Keeps the spans in a folder within their limit, by a table of their files that all servers share.

The files are the truth. The table is set right from them at each start and once an hour, so it can be lost.
"""

import contextlib
import functools
import itertools
import os
import shutil
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from vllm_patches.spans.features.offloading import files, scan
from vllm_patches.spans.hooks.engine.database import DISK_ERRORS, Database

FILE_NAME = "span-files.sqlite3"
# Without a limit, spans take at most this share of the room that other files leave on their disk.
DEFAULT_SHARE = 0.8
_SECONDS_BETWEEN_SCANS, _ABANDONED_AFTER_SECONDS = 3600, 600
# A transaction holds up every server's writes, so none deals with more files than this.
_BATCH = 1000
_SCHEMA = (
    "CREATE TABLE files (path TEXT PRIMARY KEY, size INTEGER, used REAL) WITHOUT ROWID",
    "CREATE INDEX files_by_use ON files (used)",
    "CREATE TABLE folder AS SELECT 0 AS size, 0.0 AS scanned",
    "CREATE TRIGGER added AFTER INSERT ON files BEGIN UPDATE folder SET size = size + new.size; END",
    "CREATE TRIGGER gone AFTER DELETE ON files BEGIN UPDATE folder SET size = size - old.size; END",
    "CREATE TRIGGER resized AFTER UPDATE OF size ON files "
    "BEGIN UPDATE folder SET size = size - old.size + new.size; END",
)
_ENTER = (
    "INSERT INTO files VALUES (?, ?, ?) "
    "ON CONFLICT (path) DO UPDATE SET size = excluded.size, used = max(used, excluded.used)"
)


class Ledger:
    """A `limit` of 0 stands for the default. Paths begin with `root`. Any thread may call this."""

    def __init__(self, root: str, limit: int) -> None:
        self._root, self._limit = root, limit
        self._database = Database(Path(root, FILE_NAME), _SCHEMA, ["synchronous = OFF"])
        # When each span was last used, by its files, until that is entered.
        self._uses: dict[tuple[str, ...], float] = {}
        self._lock = threading.Lock()
        self.has_scanned = False
        # Since the last upkeep. An idle server leaves the folder alone.
        self._was_used = False

    def used(self, paths: Sequence[str]) -> None:
        """It does not wait for the disk."""
        with self._lock:
            self._uses[tuple(paths)] = time.time()

    @contextlib.contextmanager
    def room_for(self, paths: Sequence[str], size_of_each: int) -> Iterator[None]:
        """Write the files within this. Raises an OSError if the limit cannot hold them."""
        rows = [(self._relative(path), size_of_each, now) for now in [time.time()] for path in paths]
        self._enter(rows)
        try:
            yield
        except OSError:
            self.forget([path for path in paths if not os.path.exists(path)])
            raise
        # Another writer may have taken this room meanwhile, before there was anything to delete in it.
        self._enter(rows)

    def forget(self, paths: Sequence[str]) -> None:
        with contextlib.suppress(*DISK_ERRORS):
            self._database.write(functools.partial(_forget, list(map(self._relative, paths))))

    def upkeep(self) -> None:
        self.enter_uses()
        if not self.has_scanned or (self._was_used and self._database.read(_is_scan_due)):
            self._scan()
            self.has_scanned = True
        self._was_used = False

    def enter_uses(self) -> None:
        with self._lock:
            uses, self._uses = self._uses, {}
        rows = [(when, self._relative(path)) for paths, when in uses.items() for path in paths]
        if rows:
            self._was_used = True
            with contextlib.suppress(*DISK_ERRORS):
                update = "UPDATE files SET used = max(used, ?) WHERE path = ?"
                self._database.write(lambda connection: connection.executemany(update, rows))

    def _enter(self, rows: Sequence[tuple[str, int, float]]) -> None:
        self.enter_uses()
        while not self._database.write(functools.partial(self._enter_if_they_fit, rows)):
            pass

    def _enter_if_they_fit(
        self, rows: Sequence[tuple[str, int, float]], connection: sqlite3.Connection
    ) -> bool:
        """Otherwise it deletes some of the least recently used. That works on a full disk too."""
        (total,), own = connection.execute("SELECT size FROM folder").fetchone(), {row[0] for row in rows}
        limit = self._limit or DEFAULT_SHARE * (total + shutil.disk_usage(self._root).free)
        if (needed := sum(row[1] for row in rows)) > limit:
            raise OSError(f"a span of {needed} bytes is over the limit of {limit:.0f}")
        sizes = (connection.execute("SELECT size FROM files WHERE path = ?", [path]) for path in own)
        excess = total + needed - sum(size for found in sizes for (size,) in found) - limit
        if excess <= 0:
            connection.executemany(_ENTER, rows)
            return True
        oldest = connection.execute("SELECT * FROM files ORDER BY used LIMIT ?", [_BATCH + len(own)])
        victims, last_used = [], None
        for path, size, used in (row for row in oldest.fetchall() if row[0] not in own):
            # The files of a span have one time, and go together.
            if excess <= 0 and used != last_used:
                break
            victims.append(path)
            excess, last_used = excess - size, used
        if not victims:
            raise sqlite3.DatabaseError("its total is not the sum of its files")
        for path in filter(files.is_ours, victims):
            Path(self._root, path).unlink(missing_ok=True)
        _forget(victims, connection)
        return False

    def _scan(self) -> None:
        self._database.write(
            lambda connection: connection.execute("UPDATE folder SET scanned = ?", [time.time()])
        )
        found, after = filter(self._is_kept, scan.span_files(self._root)), ""
        while batch := list(itertools.islice(found, _BATCH)):
            self._database.write(functools.partial(self._set_right, batch, after, batch[-1].path))
            after = batch[-1].path
        self._database.write(functools.partial(self._set_right, [], after, "\U0010ffff"))
        self._enter([])

    def _is_kept(self, file: scan.Found) -> bool:
        is_abandoned = file.path.endswith(".tmp") and time.time() - file.modified > _ABANDONED_AFTER_SECONDS
        if is_abandoned:
            Path(self._root, file.path).unlink(missing_ok=True)
        return not is_abandoned

    def _set_right(
        self, found: Sequence[scan.Found], after: str, last: str, connection: sqlite3.Connection
    ) -> None:
        entered = dict(
            connection.execute("SELECT path, size FROM files WHERE path > ? AND path <= ?", [after, last])
        )
        connection.executemany(_ENTER, [file for file in found if entered.pop(file.path, None) != file.size])
        _forget([path for path in entered if not os.path.exists(os.path.join(self._root, path))], connection)

    def _relative(self, path: str) -> str:
        return path[len(self._root) :].lstrip("/")


def _forget(paths: Sequence[str], connection: sqlite3.Connection) -> None:
    connection.executemany("DELETE FROM files WHERE path = ?", [[path] for path in paths])


def _is_scan_due(connection: sqlite3.Connection) -> bool:
    return (
        time.time() - connection.execute("SELECT scanned FROM folder").fetchone()[0] > _SECONDS_BETWEEN_SCANS
    )
