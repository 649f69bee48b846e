"""An SQLite file that engines on several machines share, and the thread that looks after it.

The folder may be on NFS, where SQLite's write-ahead log does not work. So this keeps to the rollback journal,
and opens the file anew for each transaction, which also notices that it has been deleted.
"""

import contextlib
import os
import sqlite3
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from vllm_patches.core.log import logger

T = TypeVar("T")
# What a full, read-only or unreachable disk raises.
DISK_ERRORS = (OSError, sqlite3.Error)
_VERSION, _LOCK_WAIT_SECONDS = 1, 30


class Database:
    """Without a `path` it is in memory. `pragmas` hold for each transaction."""

    def __init__(self, path: Path | None, schema: Sequence[str], pragmas: Sequence[str] = ()) -> None:
        self._path, self._schema, self._pragmas = path, schema, pragmas
        self._lock = threading.Lock()
        self._in_memory = None if path else sqlite3.connect(":memory:", check_same_thread=False)

    def read(self, work: Callable[[sqlite3.Connection], T]) -> T:
        return self._run("BEGIN", work)

    def write(self, work: Callable[[sqlite3.Connection], T]) -> T:
        return self._run("BEGIN IMMEDIATE", work)

    def _run(self, begin: str, work: Callable[[sqlite3.Connection], T]) -> T:
        with self._lock:
            try:
                return self._transaction(begin, work)
            except sqlite3.DatabaseError as error:
                # Its subclasses are for all that is not damage.
                if type(error) is not sqlite3.DatabaseError or self._path is None:
                    raise
                os.replace(self._path, f"{self._path}.damaged")
                logger.warning("span_cache: %s is damaged (%s), and starts anew", self._path, error)
                return self._transaction(begin, work)

    def _transaction(self, begin: str, work: Callable[[sqlite3.Connection], T]) -> T:
        with self._connection() as connection, connection:
            if _version(connection) != _VERSION:
                self._create(connection)
            connection.execute(begin)
            return work(connection)

    def _create(self, connection: sqlite3.Connection) -> None:
        connection.execute("BEGIN IMMEDIATE")
        if _version(connection) == 0:
            for statement in (*self._schema, f"PRAGMA user_version = {_VERSION}"):
                connection.execute(statement)
        connection.commit()
        if _version(connection) != _VERSION:
            raise sqlite3.NotSupportedError(f"{self._path} is from a later release of vllm-patches")

    @contextlib.contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        if self._in_memory:
            yield self._in_memory
        elif path := self._path:
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch(0o660)
            with contextlib.closing(sqlite3.connect(path, _LOCK_WAIT_SECONDS)) as connection:
                for pragma in self._pragmas:
                    connection.execute(f"PRAGMA {pragma}")
                yield connection


def _version(connection: sqlite3.Connection) -> int:
    return connection.execute("PRAGMA user_version").fetchone()[0]


def repeat(method: Callable[[], None], seconds: float, stop: threading.Event) -> None:
    """Calls it in a thread, now and after each pause, until `stop` is set or its object is gone."""
    reference = weakref.WeakMethod(method)

    def run() -> None:
        while not stop.is_set() and (call := reference()):
            call()
            del call
            stop.wait(seconds)

    threading.Thread(target=run, name="span-cache-upkeep", daemon=True).start()
