"""vLLM's HTTP API, as far as the checks need it."""

import contextlib
import math
import re
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vllm_patches.cli.connection import Connection
from vllm_patches.cli.doctor.distance import Answer
from vllm_patches.cli.doctor.metrics import Metrics
from vllm_patches.problem import GIVE_VLLMS_ADDRESS, Problem
from vllm_patches.spans.prompt import markers
from vllm_patches.spans.settings import TRANSIENT_SALT

Markers = Mapping[str, object]
# A text part of a chat, and whether it is marked with `cache_span`.
Part = tuple[str, bool]

COMPLETIONS, CHAT, RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/responses"
_RANK_HEADER = "X-data-parallel-rank"


@dataclass(frozen=True)
class Count:
    """How many tokens of a request were not computed, and who says so.

    With `includes_others`, other clients' tokens may be among them. With `includes_prefix`, a prefix hit is.
    """

    tokens: int
    source: str
    includes_others: bool = False
    includes_prefix: bool = False


@dataclass(frozen=True)
class Reply:
    answers: list[Answer]
    seconds: float
    count: Count | None
    fallback_reasons: frozenset[str]


def new_salt() -> str:
    """Nothing is cached under a new salt, and no other client can hit what is stored under it."""
    return TRANSIENT_SALT + secrets.token_hex(16)


class Server:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._model, self.max_model_len = base_model(connection)
        self.model_name = connection.quote(self._model)
        self.version: str | None = None
        with contextlib.suppress(Problem, LookupError, TypeError):
            self.version = connection.quote(connection.get_json("/version")["version"])
        self.metrics = Metrics(connection)
        # The data-parallel rank that gets the requests. Each rank has a cache of its own.
        self.rank: int | None = None
        self._top_logprobs = 20

    def count_ranks(self) -> int:
        """vLLM refuses a rank that it does not have, and says how many it has."""
        try:
            self._post(COMPLETIONS, {"prompt": [0], "max_tokens": 1}, new_salt(), rank=10**6)
        except Problem as problem:
            if found := re.search(r"out of range \[0, ([1-9]\d{0,3})\)", problem.cause):
                return int(found[1])
            if problem.status is None:
                raise
        return 1

    def tokenize(self, text: str, limit: int) -> list[int] | None:
        """None if the server has no tokenizer. Proxies often hide `/tokenize`, so this is a completion."""
        body = {"prompt": text, "max_tokens": 1, "return_token_ids": True}
        body |= {"truncate_prompt_tokens": limit, "truncation_side": "right"}
        try:
            reply = self._post(COMPLETIONS, body, new_salt(), self.rank)
        except Problem as problem:
            if problem.status in (400, 500):
                return None
            raise
        with expecting_vllm(COMPLETIONS):
            return [int(token) for token in reply["choices"][0].get("prompt_token_ids") or ()] or None

    def complete(
        self, prompts: Sequence[list[int]], salt: str, marks: Markers | None = None, counted: bool = False
    ) -> Reply:
        """With `counted`, `/metrics` is read before and after. A count is of use only for one prompt."""
        # Without the switch, a server with discovery would splice the prompts that are meant to be exact.
        keys = marks or {markers.SWITCH: False}
        body = {"prompt": prompts, "max_tokens": 1, "vllm_xargs": keys, "logprobs": self._top_logprobs}
        body |= {"return_tokens_as_token_ids": True}
        try:
            reply = self._ask(COMPLETIONS, body, salt, counted)
        except Problem as problem:
            found = re.search(r"logprobs.*max allowed: (\d+)", problem.cause)
            if not found or int(found[1]) >= self._top_logprobs:
                raise
            self._top_logprobs = int(found[1])
            return self.complete(prompts, salt, marks, counted)
        if len(reply.answers) != len(prompts):
            raise _not_vllms_answer(COMPLETIONS)
        return reply

    def chat(self, path: str, parts: Sequence[Part], salt: str, counted: bool = False) -> Reply:
        """One user message, at gap 0, through CHAT or RESPONSES."""
        kind = "text" if path == CHAT else "input_text"
        content = [{"type": kind, "text": text, "cache_span": marked} for text, marked in parts]
        messages = [{"role": "user", "content": content}]
        body: dict[str, object] = {"vllm_xargs": {markers.GAP_LENGTH: 0}}
        if path == CHAT:
            body |= {"messages": messages, "max_tokens": 1}
        else:
            body |= {"input": messages, "max_output_tokens": 1, "store": False}
        return self._ask(path, body, salt, counted)

    def answer(
        self, messages: Sequence[object], grammar: str, max_tokens: int, salt: str, has_spans: bool
    ) -> str:
        """A chat's answer under the server's own policy, held to a regular expression."""
        body = {"messages": messages, "max_tokens": max_tokens, "structured_outputs": {"regex": grammar}}
        body |= {
            "vllm_xargs": {markers.SWITCH: has_spans},
            "chat_template_kwargs": {"enable_thinking": False},
        }
        reply = self._post(CHAT, body, salt, self.rank)
        with expecting_vllm(CHAT):
            return str(reply["choices"][0]["message"]["content"] or "")

    def checks_markers(self) -> bool:
        """Whether the API server has the span cache, which refuses a marker that stock vLLM passes on."""
        try:
            body = {"prompt": [0], "max_tokens": 1, "vllm_xargs": {markers.STARTS: [-1]}}
            self._post(COMPLETIONS, body, new_salt(), self.rank)
        except Problem as problem:
            if markers.STARTS not in problem.cause:
                raise
            return True
        return False

    def _ask(self, path: str, body: Mapping[str, object], salt: str, counted: bool) -> Reply:
        before = self.metrics.read() if counted else None
        started = time.perf_counter()
        reply = self._post(path, body, salt, self.rank)
        seconds = time.perf_counter() - started
        change = self.metrics.since(before)
        with expecting_vllm(path):
            answers = _answers(reply) if path == COMPLETIONS else []
            count = _cached_tokens(reply, path)
        if count is None and change is not None:
            count = Count(change.reused_tokens, "/metrics", includes_others=not change.quiet)
        return Reply(answers, seconds, count, change.fallback_reasons if change else frozenset())

    def _post(self, path: str, body: Mapping[str, object], salt: str, rank: int | None) -> Any:
        body = {"model": self._model, "temperature": 0, "cache_salt": salt, **body}
        return self._connection.call("POST", path, body, {} if rank is None else {_RANK_HEADER: str(rank)})


def base_model(connection: Connection) -> tuple[str, int]:
    """The model's name and `max_model_len`. LoRA adapters are listed too, each with a parent."""
    try:
        listing = connection.get_json("/v1/models")
    except Problem as problem:
        if problem.status in (404, 405, 501):
            raise Problem(f"This is not vLLM: {problem.cause}", GIVE_VLLMS_ADDRESS) from None
        raise
    with expecting_vllm("/v1/models"):
        for card in listing["data"]:
            if str(card.get("owned_by")).startswith("vllm") and not card.get("parent"):
                return card["id"], int(card["max_model_len"])
    raise Problem("This is not vLLM: /v1/models lists no model that vLLM serves.", GIVE_VLLMS_ADDRESS)


def _answers(reply: Any) -> list[Answer]:
    answers: list[Answer] = []
    for choice in sorted(reply["choices"], key=lambda choice: choice["index"]):
        answer = {token: float(value) for token, value in choice["logprobs"]["top_logprobs"][0].items()}
        if not answer or not all(map(math.isfinite, answer.values())):
            raise Problem("The model's log-probabilities are not numbers.", "Read the server's log.")
        answers.append(answer)
    return answers


def _cached_tokens(reply: Any, path: str) -> Count | None:
    """The Responses API always has this count, and the others with `--enable-prompt-tokens-details`."""
    key = "input_tokens_details" if path == RESPONSES else "prompt_tokens_details"
    tokens = ((reply.get("usage") or {}).get(key) or {}).get("cached_tokens")
    source = f"the usage in {path}"
    return None if tokens is None else Count(int(tokens), source, includes_prefix=True)


@contextlib.contextmanager
def expecting_vllm(path: str) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
        raise _not_vllms_answer(path) from None


def _not_vllms_answer(path: str) -> Problem:
    return Problem(f"This is not vLLM: the answer from {path} lacks vLLM's fields.", GIVE_VLLMS_ADDRESS)
