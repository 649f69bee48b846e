"""Telling a LoRA adapter from its retrained self. vLLM's block hashes cover only its name and path."""

from collections import Counter

from vllm_patches.spans.engine.interfaces import Lora


class LoraVersions:
    def __init__(self) -> None:
        self._num_loads: Counter[int] = Counter()
        self._first_seen: dict[tuple[str, str], tuple[int, int]] = {}

    def reloaded(self, lora_id: int) -> None:
        """The weights under this id may be other ones from now on."""
        self._num_loads[lora_id] += 1

    def version(self, lora: Lora | None) -> bytes:
        """Empty for the first weights that were used under the adapter's name and path."""
        if lora is None:
            return b""
        version = (lora.id, self._num_loads[lora.id])
        is_first = self._first_seen.setdefault((lora.name, lora.path), version) == version
        return b"" if is_first else b" adapter %d load %d" % version
