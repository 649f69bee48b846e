"""Finding the spans' files below a `root_dir`, whichever model and server they are from."""

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

from vllm_patches.spans.features.offloading import files


class Found(NamedTuple):
    """`path` is relative to the `root_dir`."""

    path: str
    size: int
    modified: float


def span_files(root: str, folder: str = "") -> Iterator[Found]:
    """In the order of their paths. Only a model's own folder may be a link."""
    depth = folder.count("/")
    try:
        with os.scandir(os.path.join(root, folder)) as listing:
            entries = sorted(listing, key=lambda entry: entry.name + "/" * (depth < 3))
    except OSError:
        return
    for entry in entries:
        path = folder + entry.name
        with contextlib.suppress(OSError):
            if depth < 3 and entry.is_dir(follow_symlinks=not depth):
                yield from span_files(root, f"{path}/")
            elif files.is_ours(path) and entry.is_file(follow_symlinks=False):
                status = entry.stat()
                yield Found(path, status.st_size, status.st_mtime)
