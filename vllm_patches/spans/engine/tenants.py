"""Naming a tenant for other engines too. A LoRA adapter can be retrained under its old name and folder, so it
is named by the content of its files."""

import hashlib
import os
from pathlib import Path

from vllm_patches.core.log import logger
from vllm_patches.spans.planning.keys import digest_of

_ADAPTER_FILES = ("adapter_", "new_embeddings")


class AdapterFiles:
    """The folder of an adapter, as it was just before the workers read it."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._stamps, self._digest, self._private = _stamps(folder), b"", os.urandom(32)
        self._has_warned = False

    @property
    def is_unchanged(self) -> bool:
        return bool(self._stamps) and self._stamps == _stamps(self.folder)

    def disown(self) -> None:
        """The workers may hold other weights than these from now on."""
        self._stamps, self._has_warned = {}, True

    def digest(self) -> bytes:
        """Random where the files do not tell what the workers hold, so that no other engine has the same."""
        if not self._digest and self.is_unchanged:
            self._digest = _digest_of_files(self.folder, sorted(self._stamps))
        if self._digest and self.is_unchanged:
            return self._digest
        if not self._has_warned:
            logger.warning(
                "span_cache: spans of the adapter %s are not shared with other engines, since it is not a "
                "local folder, or has changed since it was loaded",
                self.folder,
            )
        self.disown()
        return self._private


class LoadedAdapters:
    """By vLLM's id. The workers read an adapter's files when they first meet its id, or are told to again."""

    def __init__(self) -> None:
        self._by_id: dict[int, AdapterFiles] = {}

    def seen(self, lora_id: int, folder: str, is_read_again: bool = False) -> AdapterFiles:
        files = self._by_id.get(lora_id)
        if files and is_read_again and not (files.folder == folder and files.is_unchanged):
            self.removed(lora_id)
        elif files and files.folder != folder:
            files.disown()
        if lora_id not in self._by_id:
            self._by_id[lora_id] = AdapterFiles(folder)
        return self._by_id[lora_id]

    def removed(self, lora_id: int) -> None:
        if files := self._by_id.pop(lora_id, None):
            files.disown()


class Tenant(bytes):
    """Its bytes tell it from the other tenants of this engine. Its attributes go into stored keys."""

    cache_salt = ""
    adapter_name = ""
    adapter_files: AdapterFiles | None = None


def _stamps(folder: str) -> dict[str, tuple[int, ...]]:
    try:
        files = Path(folder).expanduser().iterdir()
        found = {file.name: file.stat() for file in files if file.name.startswith(_ADAPTER_FILES)}
    except (OSError, ValueError, RuntimeError):
        return {}
    return {name: (one.st_ino, one.st_size, one.st_mtime_ns, one.st_ctime_ns) for name, one in found.items()}


def _digest_of_files(folder: str, names: list[str]) -> bytes:
    fields: list[bytes | str] = []
    try:
        for name in names:
            digest = hashlib.sha256()
            with (Path(folder).expanduser() / name).open("rb") as file:
                while piece := file.read(1 << 20):
                    digest.update(piece)
            fields += [name, digest.digest()]
    except OSError:
        return b""
    return digest_of(fields)
