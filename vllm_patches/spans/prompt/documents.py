"""Documents that come on their own, in the body of `POST /v1/spans`."""

import json
from typing import NamedTuple

from vllm_patches.records import is_text
from vllm_patches.spans.prompt.tokenizer import Tokenizer, count_tokens_up_to

# The engine hashes a call's documents between two steps, so one call must not be too large.
MAX_DOCUMENTS, MAX_TOKENS = 1024, 1 << 20
# Room for MAX_TOKENS in any script, even with each character escaped. The event loop parses the body.
MAX_BODY_BYTES = 32 << 20


class Body(NamedTuple):
    documents: list[str]
    pin: bool
    cache_salt: str | None
    model: str | None


def read_body(raw: bytes) -> Body:
    """Raises a ValueError that names the key, and repeats no document."""
    try:
        body = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"The body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise ValueError('The body must be an object, such as {"documents": ["text"]}.')
    if (unknown := next((key for key in body if key not in Body._fields), None)) is not None:
        raise ValueError(f"{unknown[:40]!a} is no key of this route; it has {', '.join(Body._fields)}.")
    texts, pin, salt, model = (body.get(key) for key in Body._fields)
    if not isinstance(texts, list) or not texts:
        raise ValueError("documents must be a list of one or more texts.")
    if len(texts) > MAX_DOCUMENTS:
        raise ValueError(f"documents has {len(texts)} entries; a call may have {MAX_DOCUMENTS}.")
    for index, text in enumerate(texts):
        if not is_text(text):
            raise ValueError(f"documents[{index}] must be Unicode text, and not empty.")
    if not isinstance(pin, bool | None):
        raise ValueError("pin must be true or false.")
    if isinstance(salt, str) and salt.strip() and not is_text(salt):
        raise ValueError("cache_salt must be Unicode text.")
    if not isinstance(model, str | None):
        raise ValueError("model must be the name of the served model.")
    return Body(texts, bool(pin), salt, model)


def tokenize(tokenizer: Tokenizer, text: str, limit: int) -> list[int] | None:
    """The tokens that the text is stored under when a chat marks it. None if they reach `limit`."""
    text = text.strip()
    if len(text) >= limit and count_tokens_up_to(tokenizer, text, limit) == limit:
        return None
    return list(tokenizer.encode(text, add_special_tokens=False))
