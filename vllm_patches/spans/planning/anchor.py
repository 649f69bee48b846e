"""The anchor: the fixed text that every document is computed behind.

Models pour attention onto a sequence's first token, and treat the first text of a message specially. A
document computed in that place would keep both traits wherever it is spliced. So the anchor is the chat
template and then a paragraph about nothing in particular, as if another document had come first.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import Protocol

PARAGRAPH = (
    "The path follows the river for most of the way, and then climbs through a wood of birch and alder. In "
    "spring the ground is soft, so walkers tend to keep to the higher side, where an old wall gives some "
    "shelter from the wind. Near the top the trees thin out and the whole valley comes into view, with its "
    "scattered farms and a line of low hills behind them. People who know the area say that the light is "
    "best in the late afternoon. The way down is shorter but steeper, and it ends at a footbridge, not far "
    "from where the walk began.\n\n"
)
_PLACE = "SPANCACHEPLACE"
_SYSTEM = {"role": "system", "content": "You are a helpful assistant."}
_USER = {"role": "user", "content": _PLACE}
# What a template that prints today's date gets. With the real one, no stored span would hit on the next day.
_DATE = datetime(2024, 7, 26)


class ChatTokenizer(Protocol):
    def apply_chat_template(
        self, messages: list[dict[str, str]], /, *, tokenize: bool, **variables: object
    ) -> str: ...
    def encode(self, text: str, /, *, add_special_tokens: bool) -> Sequence[int]: ...


def anchor_tokens(tokenizer: ChatTokenizer | None, bos_token_id: int | None, max_model_len: int) -> list[int]:
    """The paragraph is left out where it would take a large part of the model's length."""
    opening = opening_tokens(tokenizer, bos_token_id)
    paragraph = tokenizer.encode(PARAGRAPH, add_special_tokens=False) if tokenizer else ()
    return [*opening, *paragraph] if 8 * len(paragraph) <= max_model_len else opening


def opening_tokens(tokenizer: ChatTokenizer | None, bos_token_id: int | None) -> list[int]:
    """The chat template up to the start of a user's words, or else the model's start token."""
    for messages in ([_USER], [_SYSTEM, _USER]):
        if tokenizer is None:
            break
        try:
            text = tokenizer.apply_chat_template(messages, tokenize=False, **_on_a_fixed_date(tokenizer))
            return list(tokenizer.encode(text[: text.index(_PLACE)], add_special_tokens=False))
        except Exception:
            # There is no template, or it refuses these messages, with an error of any type.
            continue
    return [] if bos_token_id is None else [bos_token_id]


def _on_a_fixed_date(tokenizer: ChatTokenizer) -> dict[str, str]:
    """A template takes no functions as variables, so a macro hides the one that tells the time."""
    template = getattr(tokenizer, "chat_template", None)
    if not isinstance(template, str) or "strftime_now" not in template:
        return {}
    fields = "".join(f" | replace('%{code}', '{_DATE:%{code}}')" for code in "aAbBdeFHmMSTyY")
    macro = "{%- macro strftime_now(format) %}{{ format" + fields + " }}{% endmacro -%}"
    return {"chat_template": macro + template}
