"""Reads the text of each token from one of vLLM's tokenizers, once, at the engine's start."""

from typing import Any

from vllm_patches.spans.features.discovery.boundaries import Vocabulary


def vocabulary_of(tokenizer: Any) -> Vocabulary:
    if tokenizer is None:
        return Vocabulary()
    # Some tokenizers drop the space at the start of a text, so each token is decoded behind another.
    lead = tokenizer.encode("a", add_special_tokens=False)[-1]
    skipped = len(tokenizer.decode([lead]))

    def text_of(token: int) -> str:
        try:
            return str(tokenizer.decode([lead, token], skip_special_tokens=False))[skipped:]
        except Exception:
            # A vocabulary can have unused ids, for which tokenizers raise errors of any type.
            return "\N{REPLACEMENT CHARACTER}"

    added = getattr(tokenizer, "added_tokens_decoder", {})
    special = {*tokenizer.all_special_ids, *(token for token in added if added[token].special)}
    return Vocabulary([text_of(token) for token in range(len(tokenizer))], special)
