"""The fixed text before every source. Without one, a document's first token is an attention sink."""

from typing import Any

_PLACE = "SPANCACHEPLACE"
_SYSTEM = {"role": "system", "content": "You are a helpful assistant."}
_USER = {"role": "user", "content": _PLACE}


def anchor_tokens(tokenizer: Any, bos_token_id: int | None) -> list[int]:
    """The chat template up to the start of a user's words, or else the model's start token."""
    for messages in ([_USER], [_SYSTEM, _USER]):
        try:
            text = tokenizer.apply_chat_template(messages, tokenize=False)
            return list(tokenizer.encode(text[: text.index(_PLACE)], add_special_tokens=False))
        except Exception:
            # No tokenizer, no template, or a template that raises whatever it likes.
            continue
    return [] if bos_token_id is None else [bos_token_id]
