"""Documents that come on their own, in the body of `POST /v1/spans`."""

import json
from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field, ValidationError

from vllm_patches.records import is_text
from vllm_patches.spans.planning.keys import digest_of
from vllm_patches.spans.prompt.tokenizer import Tokenizer, count_tokens_up_to

# The engine hashes a call's documents between two steps, so one call must not be too large.
MAX_DOCUMENTS, MAX_TOKENS = 1024, 1 << 20
# Room for MAX_TOKENS in any script, even with each character escaped. The event loop parses the body.
MAX_BODY_BYTES = 32 << 20
MAX_NAME_LENGTH = 4096


def _text(value: str) -> str:
    if not is_text(value):
        raise ValueError
    return value


def _salt(value: str) -> str:
    """vLLM has its own rule for a blank salt."""
    return _text(value) if value.strip() else value


def _name(value: str) -> str:
    if len(value) > MAX_NAME_LENGTH:
        raise ValueError
    return _text(value)


_Names = Annotated[list[Annotated[str, AfterValidator(_name)]], Field(max_length=MAX_DOCUMENTS)] | None
_NAMES = f"a list with a text of up to {MAX_NAME_LENGTH} characters for each document"


class Body(BaseModel, strict=True, frozen=True):
    """Each description ends the sentence "<key> must be ..."."""

    documents: list[Annotated[str, AfterValidator(_text)]] = Field(
        min_length=1, max_length=MAX_DOCUMENTS, description="a list of one or more texts"
    )
    pin: Annotated[bool | None, AfterValidator(bool)] = Field(False, description="true or false")
    cache_salt: Annotated[str, AfterValidator(_salt)] | None = Field(None, description="Unicode text")
    model: str | None = Field(None, description="the name of the served model")
    names: _Names = Field(None, description=_NAMES)
    synced_from: _Names = Field(None, description=_NAMES)

    def labels(self) -> list[tuple[str, str, str]]:
        blanks = [""] * len(self.documents)
        given = zip(self.documents, self.names or blanks, self.synced_from or blanks, strict=True)
        return [(name, file, file and digest(text, self.cache_salt)) for text, name, file in given]


def digest(text: str, salt: str | None) -> str:
    """By which `spans sync` knows, without a tokenizer, that a document is as it was."""
    return digest_of([salt or "", text.strip()]).hex()[:32]


def read_body(raw: bytes) -> Body:
    """Raises a ValueError that names the key, and repeats no document."""
    try:
        # pydantic's own parser would refuse half of a surrogate pair without saying which document has it.
        body = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"The body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise ValueError('The body must be an object, such as {"documents": ["text"]}.')
    # With `extra="forbid"`, a body of a million keys would stall the event loop with a million errors.
    keys = Body.model_fields
    if (unknown := next((key for key in body if key not in keys), None)) is not None:
        raise ValueError(f"{unknown[:40]!a} is no key of this route; it has {', '.join(keys)}.")
    for name in ("names", "synced_from"):
        given, texts = body.get(name), body.get("documents")
        if isinstance(given, list) and isinstance(texts, list) and len(given) != len(texts):
            raise ValueError(f"{name} must be {_NAMES}.")
    try:
        return Body.model_validate(body)
    except ValidationError as error:
        # pydantic's own message quotes the input.
        first = error.errors()[0]
    key, *index = first["loc"]
    if first["type"] == "too_long":
        raise ValueError(f"{key} has {len(body[key])} entries; a call may have {MAX_DOCUMENTS}.")
    if index and key == "documents":
        raise ValueError(f"{key}{index} must be Unicode text, and not empty.")
    raise ValueError(f"{key} must be {keys[str(key)].description}.")


def tokenize(tokenizer: Tokenizer, text: str, limit: int) -> list[int] | None:
    """The tokens that the text is stored under when a chat marks it. None if they reach `limit`."""
    text = text.strip()
    if len(text) >= limit and count_tokens_up_to(tokenizer, text, limit) == limit:
        return None
    return list(tokenizer.encode(text, add_special_tokens=False))
