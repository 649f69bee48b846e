"""A block of a span as a file: vLLM's bytes, and then a seal over them and the file's name.

This is a stored format, which docs/offloading.md describes. Format 1 has no seal. vLLM reads only a block's
bytes, so releases that know only that format can read this one too.
"""

import contextlib
import errno
import mmap
import os
import re
import stat
import uuid

import xxhash

from vllm_patches.spans.features.offloading.stored_keys import SUFFIX

# A whole page, so that one direct read or write takes the block and its seal together.
SEAL_BYTES = 4096
_MAGIC = b"vllm-patches span 2\n"
_ENDING = f"{SUFFIX.hex()}.bin"
# Below a `root_dir`, as vLLM lays it out. A writer that was killed leaves a temporary file.
_RELATIVE_PATH = re.compile(
    rf"[^/]+_r\d+/[0-9a-f]{{3}}/[0-9a-f]{{2}}_g\d+/[0-9a-f]{{48}}{re.escape(_ENDING)}(_\w+\.tmp)?"
)


class Damaged(OSError):
    pass


def is_span_file(path: str) -> bool:
    return path.endswith(_ENDING)


def is_ours(relative_path: str) -> bool:
    return bool(_RELATIVE_PATH.fullmatch(relative_path))


def is_there(path: str, block_bytes: int) -> bool:
    try:
        status = os.stat(path)
    except OSError:
        return False
    return stat.S_ISREG(status.st_mode) and status.st_size in (block_bytes, block_bytes + SEAL_BYTES)


def new_page() -> mmap.mmap:
    """Room for a seal, aligned as direct I/O needs it."""
    return mmap.mmap(-1, SEAL_BYTES)


def read(path: str, block: memoryview, page: mmap.mmap, is_direct: bool) -> bool:
    """Fills `block`, and returns whether the file was sealed. Raises `Damaged`."""
    descriptor = os.open(path, os.O_RDONLY | (os.O_DIRECT if is_direct else 0))
    try:
        size = os.readv(descriptor, [block, page])
    except OSError as error:
        raise Damaged(path) if error.errno == errno.EIO else error from None
    finally:
        os.close(descriptor)
    # Of format 1, only what a power cut leaves can be told from KV.
    if size == len(block) and any(block[:SEAL_BYTES]):
        return False
    if size != len(block) + SEAL_BYTES or page[:] != _seal(path, block):
        raise Damaged(path)
    return True


def write(path: str, block: memoryview, page: mmap.mmap, is_direct: bool) -> None:
    """The file appears whole or not at all."""
    page[:] = _seal(path, block)
    temporary = f"{path}_{uuid.uuid4().hex}.tmp"
    os.makedirs(os.path.dirname(path), exist_ok=True)
    descriptor = os.open(temporary, os.O_CREAT | os.O_WRONLY | (os.O_DIRECT if is_direct else 0), 0o644)
    try:
        try:
            if os.writev(descriptor, [block, page]) != len(block) + SEAL_BYTES:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        finally:
            os.close(descriptor)
        os.replace(temporary, path)
    except OSError:
        with contextlib.suppress(OSError):
            os.remove(temporary)
        raise


def _seal(path: str, block: memoryview) -> bytes:
    digest = xxhash.xxh3_128("/".join(path.rsplit("/", 2)[1:]).encode())
    digest.update(block)
    return (_MAGIC + digest.digest()).ljust(SEAL_BYTES, b"\0")
