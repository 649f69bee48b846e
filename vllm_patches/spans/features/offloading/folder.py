"""The spans in one of vLLM's file tiers. Its threads, queues and file names stay, and so do its own files.

Only the reading and writing of a span's files is taken over, to seal them and to keep to the limit.
"""

import contextlib
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any

from cachetools import TTLCache

from vllm_patches.core.log import logger
from vllm_patches.spans.features.offloading import files
from vllm_patches.spans.features.offloading.ledger import Ledger
from vllm_patches.spans.hooks.engine.database import DISK_ERRORS, repeat
from vllm_patches.spans.interfaces import Original

_UPKEEP_SECONDS, _SECONDS_BETWEEN_WARNINGS = 1.0, 600
# Unlike vLLM's compiled reader, ours waits for the GIL after each call to the system. So many wait at once.
_NUM_READERS = 16
# By the beginning of their files' paths.
_folders: "weakref.WeakValueDictionary[str, Folder]" = weakref.WeakValueDictionary()


class Folder:
    """`news` gets the name of a metric for each thing that vLLM's threads have to count."""

    def __init__(self, tier: Any, limit: int, news: deque[str]) -> None:
        mapper, self._news = tier.file_mapper, news
        self.path, self.block_bytes = Path(mapper.base_path), tier._block_size
        self.path_of: Callable[[bytes], str] = mapper.get_file_name
        self.is_writable = getattr(getattr(tier, "access_mode", None), "can_write", True)
        self.ledger = Ledger(os.path.dirname(mapper.base_path), limit)
        self._warned: TTLCache[str, bool] = TTLCache(8, _SECONDS_BETWEEN_WARNINGS)
        self._lock, self._stop = threading.Lock(), threading.Event()
        self._readers = futures.ThreadPoolExecutor(_NUM_READERS, "span-cache-reader")
        self._of_thread = threading.local()
        _folders[mapper.base_path] = self
        if self.is_writable:
            repeat(self._upkeep, _UPKEEP_SECONDS, self._stop)

    def shut_down(self, original: Original) -> None:
        self._stop.set()
        original()
        self._readers.shutdown()
        self.ledger.enter_uses()

    def used(self, keys: Sequence[bytes]) -> None:
        if self.is_writable:
            self.ledger.used(list(map(self.path_of, keys)))

    def has(self, keys: Sequence[bytes]) -> bool:
        return all(files.is_there(self.path_of(key), self.block_bytes) for key in keys)

    def remove(self, keys: Sequence[bytes]) -> tuple[int, int]:
        """Returns how many files were removed, and how many are left."""
        paths = list(filter(os.path.exists, map(self.path_of, keys)))
        num_removed = sum(map(self._delete, paths))
        if num_removed:
            self.ledger.forget([path for path in paths if not os.path.exists(path)])
        return num_removed, sum(map(os.path.exists, paths))

    def load(self, paths: Sequence[str], blocks: Sequence[memoryview], is_direct: bool) -> None:
        pairs, unsealed = list(zip(paths, blocks, strict=True)), {}
        reads = [self._readers.submit(self._read, path, block, is_direct) for path, block in pairs]
        futures.wait(reads)
        for number, ((path, block), read) in enumerate(zip(pairs, reads, strict=True)):
            if error := read.exception():
                # vLLM keeps the blocks before this one.
                vars(error)["num_succeeded"] = number
                raise error
            if not read.result():
                unsealed[path] = block
        if unsealed and self.is_writable:
            self._write(list(unsealed), list(unsealed.values()), is_direct)

    def store(self, paths: Sequence[str], blocks: Sequence[memoryview], is_direct: bool) -> int:
        """Returns how many it wrote. Files behind a missing one may never have been checked."""
        is_there = (files.is_there(path, self.block_bytes) for path in paths)
        first = next((number for number, found in enumerate(is_there) if not found), len(paths))
        return self._write(paths[first:], blocks[first:], is_direct) if paths[first:] else 0

    def _read(self, path: str, block: memoryview, is_direct: bool) -> bool:
        if not hasattr(self._of_thread, "page"):
            self._of_thread.page = files.new_page()
        try:
            return files.read(path, block, self._of_thread.page, is_direct)
        except files.Damaged:
            self._report("damaged_files", "%s is damaged, and its span is computed again", path)
            self._delete(path)
            raise

    def _write(self, paths: Sequence[str], blocks: Sequence[memoryview], is_direct: bool) -> int:
        try:
            with self.ledger.room_for(paths, self.block_bytes + files.SEAL_BYTES), files.new_page() as page:
                for path, block in zip(paths, blocks, strict=True):
                    files.write(path, block, page, is_direct)
        except DISK_ERRORS as error:
            self._report("failed_writes", "a span stays in RAM, since it cannot be written: %s", error)
            return 0
        return len(paths)

    def _delete(self, path: str) -> bool:
        with contextlib.suppress(OSError):
            if self.is_writable:
                os.remove(path)
                return True
        return False

    def _upkeep(self) -> None:
        try:
            self.ledger.upkeep()
        except DISK_ERRORS as error:
            self._warn("the folder's limit cannot be checked: %s", error)

    def _report(self, metric: str, message: str, argument: object) -> None:
        self._news.append(metric)
        self._warn(message, argument)

    def _warn(self, message: str, argument: object) -> None:
        with self._lock:
            if message not in self._warned:
                self._warned[message] = True
                logger.warning(f"span_cache: {message}", argument)


def batch_load_block(
    original: Original,
    paths: list[str],
    view: memoryview,
    offsets: list[int],
    block_size: int,
    use_o_direct: bool = True,
) -> None:
    if not any(map(files.is_span_file, paths)):
        return original(paths, view, offsets, block_size, use_o_direct)
    return _folder_of(paths).load(paths, _blocks(view, offsets, block_size), use_o_direct)


def batch_store_block(
    original: Original,
    paths: list[str],
    view: memoryview,
    offsets: list[int],
    block_size: int,
    use_o_direct: bool = True,
) -> int:
    if not any(map(files.is_span_file, paths)):
        return original(paths, view, offsets, block_size, use_o_direct)
    return _folder_of(paths).store(paths, _blocks(view, offsets, block_size), use_o_direct)


def _folder_of(paths: Sequence[str]) -> Folder:
    """A job has the blocks of one request, and so those of a span or of none."""
    return _folders[paths[0].rsplit("/", 3)[0].rpartition("_r")[0]]


def _blocks(view: memoryview, offsets: Sequence[int], size: int) -> list[memoryview]:
    flat = view.cast("B")
    return [flat[offset : offset + size] for offset in offsets]
