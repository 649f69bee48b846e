"""Finding what a prompt asks for, wherever it stands.

A probe learns what to repair from the attention of the text after the spans. Words that come before a span
cannot attend to it, so the probe alone repeats them behind the spans. That is the echo:

    prompt    | system | question | span | span             | end of the turn |
    probe     | system | question | span | span  | question | end of the turn |

The user's words are told from other text by the chat template's own tokens. So chats, bare tokens and
discovered spans are all treated alike, behind any front end.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from vllm_patches.spans.planning.anchor import ChatTokenizer
from vllm_patches.spans.planning.intervals import Interval, clip, count_tokens, subtract
from vllm_patches.spans.planning.repair import Asked

# Fewer tokens than this are a separator or a tag.
_FEWEST_WORDS = 4
# With fewer of the user's tokens after the spans, the question is taken to be elsewhere.
_FEWEST_IN_A_QUESTION = 8
# Earlier words fill an echo up to this. It is also the length of a question at the end of the last span.
USUAL_TOKENS = 64
# Beside a question, a longer text is taken for a document, of which only the ends may ask for anything.
_LONGEST_REQUEST = 256
# A prompt may go on for this long into the answer, as with an empty thought.
_LONGEST_BEGUN_ANSWER = 16
_PLACE = "SPANCACHEPLACE"


class Turns(NamedTuple):
    """The tokens before and after a user's words. Some templates put a tool's result in a user's turn.

    `reply` is the closing together with what opens the assistant's answer. A chat's prompt ends with it.
    """

    opening: Sequence[int] = ()
    closing: Sequence[int] = ()
    tool_opening: Sequence[int] = ()
    reply: Sequence[int] = ()


def turns_of(tokenizer: ChatTokenizer | None) -> Turns:
    turns = Turns()
    # There may be no template, or it may refuse these messages, with an error of any type.
    with contextlib.suppress(Exception):
        first, second, third, last = _around(tokenizer, "user", "assistant", "user")
        turns = Turns(_common(first[::-1], third[::-1])[::-1], _common(second, last) or second)
        turns = turns._replace(reply=_reply(tokenizer))
        before_result = _around(tokenizer, "user", "assistant", "tool")[2]
        for start in _places(np.array(before_result), turns.opening):
            if len(before_result) > start + len(turns.opening):
                turns = turns._replace(tool_opening=before_result[start:])
    return turns


def find(
    token_ids: Sequence[int],
    spans: Sequence[Interval],
    media: Sequence[Interval],
    turns: Turns,
    num_repeated: int = 0,
    num_answered: int = 0,
) -> Asked:
    """The first `num_repeated` tokens are known to have been sent before, so they are hardly the question.

    The first `num_answered` have had their own probes.
    """
    length, end = len(token_ids), spans[-1][1]
    words = [piece for turn in user_turns(token_ids, turns) for piece in _ends_of(turn, spans)]
    pieces = clip(words, 0, end)
    if not words:
        # The task is in a system prompt, between the spans, or at the end of the last one.
        pieces, end = _long_enough(subtract(0, end, spans)), min(end, length - USUAL_TOKENS)
    ends_in_question = not words or count_tokens(clip(words, end, length)) >= _FEWEST_IN_A_QUESTION
    pieces = clip(pieces, num_answered, end) or ([] if ends_in_question else pieces[-1:])
    echo: list[int] = []
    for piece in reversed(pieces):
        if (room := USUAL_TOKENS - len(echo)) < _FEWEST_WORDS:
            break
        tokens = [token for start, stop in subtract(*piece, media) for token in token_ids[start:stop]]
        is_latest = len(echo) < _FEWEST_IN_A_QUESTION
        is_new = piece[1] - num_repeated > room // 2
        is_request = is_latest and (not ends_in_question or (is_new and len(tokens) <= _LONGEST_REQUEST))
        if len(tokens) > room and not is_request:
            tokens = tokens[: room // 2] + tokens[-(room // 2) :]
        echo[:0] = tokens
    return Asked(min(end, length - 1), tuple(echo), ends_in_question)


def exchanges(token_ids: Sequence[int], spans: Sequence[Interval], turns: Turns) -> list[Interval]:
    """From the first span on, what each turn added: from its first message to the start of its answer.

    So the prompt of an earlier turn has the same exchanges, as far as it goes.
    """
    tokens, length = np.asarray(token_ids if turns.reply else ()), len(token_ids)
    replies = _places(tokens, turns.reply)
    edges = np.array(spans)
    # The number of spans that have begun by a reply's end, and that have ended by its start.
    num_begun = np.searchsorted(edges[:, 0], replies + len(turns.reply))
    is_outside = (num_begun > 0) & (num_begun == np.searchsorted(edges[:, 1], replies, "right"))
    ends = (replies[is_outside] + len(turns.reply)).tolist()
    if not ends or length - ends[-1] > _LONGEST_BEGUN_ANSWER or spans[-1][1] > ends[-1]:
        ends.append(length)
    breaks = np.sort(
        np.r_[_places(tokens, turns.closing), _places(tokens, turns.opening), edges[:, 0], length]
    )
    starts = breaks[np.searchsorted(breaks, ends[:-1])]
    starts = (starts + len(turns.opening) * np.isin(starts, _places(tokens, turns.opening))).tolist()
    starts = [
        start if start < end else before for start, before, end in zip(starts, ends, ends[1:], strict=False)
    ]
    return list(zip([0, *starts], ends, strict=True))


def is_in_later_result(before: Sequence[int], turns: Turns) -> bool:
    """Whether what follows these tokens is a tool's result, and not the first since the user spoke."""
    tokens = np.asarray(before)
    last_opening = _user_openings(tokens, turns).max(initial=0)
    return bool((_places(tokens, turns.reply) > last_opening).sum() > 1)


def _user_openings(tokens: np.ndarray, turns: Turns) -> np.ndarray:
    return np.setdiff1d(_places(tokens, turns.opening), _places(tokens, turns.tool_opening))


def user_turns(token_ids: Sequence[int], turns: Turns) -> list[Interval]:
    """A prompt without the template's tokens is all the user's."""
    tokens = np.asarray(token_ids if turns.opening else ())
    openings = _user_openings(tokens, turns)
    starts, closings = openings + len(turns.opening), np.r_[_places(tokens, turns.closing), len(token_ids)]
    ends = np.minimum(
        closings[np.searchsorted(closings, starts)], np.r_[openings[1:], len(token_ids)][: len(starts)]
    )
    return list(zip(starts.tolist(), ends.tolist(), strict=True)) or [(0, len(token_ids))]


def _ends_of(turn: Interval, spans: Sequence[Interval]) -> list[Interval]:
    """Its words before and after its spans. Those between them are labels, or documents that are no spans."""
    start, end = turn
    return _long_enough(one for one in subtract(start, end, spans) if one[0] == start or one[1] == end)


def _long_enough(pieces: Iterator[Interval]) -> list[Interval]:
    return [(start, end) for start, end in pieces if end - start >= _FEWEST_WORDS]


def _places(tokens: np.ndarray, pattern: Sequence[int]) -> np.ndarray:
    found = np.arange(len(tokens) - len(pattern) + 1 if pattern else 0)
    for offset, token in enumerate(pattern):
        found = found[tokens[found + offset] == token]
    return found


def _reply(tokenizer: ChatTokenizer | None) -> list[int]:
    """As far as it is the same at a prompt's end and before an answer in its history."""
    in_history = _around(tokenizer, "user", "assistant", "user", strip=str.lstrip)[1]
    return _common(in_history, _around(tokenizer, "user", strip=str.lstrip, is_prompt=True)[1])


def _around(
    tokenizer: ChatTokenizer | None,
    *roles: str,
    strip: Callable[[str], str] = str.strip,
    is_prompt: bool = False,
) -> list[list[int]]:
    """The template's tokens before, between and after messages. White space would merge with their text."""
    if tokenizer is None:
        raise ValueError("there is no tokenizer")
    messages = [{"role": role, "content": _PLACE} for role in roles]
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=is_prompt)
    return [list(tokenizer.encode(strip(one), add_special_tokens=False)) for one in text.split(_PLACE)]


def _common(one: list[int], other: list[int]) -> list[int]:
    differences = (index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return one[: next(differences, min(len(one), len(other)))]
