"""The anchor: the fixed text that every document is computed behind.

Models pour attention onto a sequence's first token. Without an anchor that would be the document's own
first token, which would go on drawing that attention wherever it is spliced.
"""

from collections.abc import Sequence
from typing import Protocol

_PLACE = "SPANCACHEPLACE"
_SYSTEM = {"role": "system", "content": "You are a helpful assistant."}
_USER = {"role": "user", "content": _PLACE}


class ChatTokenizer(Protocol):
    def apply_chat_template(self, messages: list[dict[str, str]], /, *, tokenize: bool) -> str: ...
    def encode(self, text: str, /, *, add_special_tokens: bool) -> Sequence[int]: ...


def anchor_tokens(tokenizer: ChatTokenizer | None, bos_token_id: int | None) -> list[int]:
    """The chat template up to the start of a user's words, or else the model's start token."""
    for messages in ([_USER], [_SYSTEM, _USER]):
        if tokenizer is None:
            break
        try:
            text = tokenizer.apply_chat_template(messages, tokenize=False)
            return list(tokenizer.encode(text[: text.index(_PLACE)], add_special_tokens=False))
        except Exception:
            # There is no template, or it refuses these messages, with an error of any type.
            continue
    return [] if bos_token_id is None else [bos_token_id]
