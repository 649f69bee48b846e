"""The check that `cache_span` works in a chat, which is how most clients mark documents."""

import dataclasses
import functools

from vllm_patches.cli.doctor.prompts import chat_documents
from vllm_patches.cli.doctor.report import Check
from vllm_patches.cli.doctor.reuse import ran_exactly
from vllm_patches.cli.doctor.server import CHAT, RESPONSES, Count, Reply, Server, new_salt
from vllm_patches.problem import Problem


class Chat:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._documents = chat_documents(server.max_model_len)
        # A word is at least one token, and one of the two documents may have been evicted.
        self._enough_tokens = len(self._documents[0].split()) // 2

    def count_if_reused(self) -> Count | None:
        count = self._reply.count if isinstance(self._reply, Reply) else None
        return count if count and not count.includes_others and count.tokens >= self._enough_tokens else None

    def marked_parts_are_reused(self) -> Check:
        reply = self._reply
        if isinstance(reply, Problem):
            return Check("chat", "skip", f"The server takes no such chat. {reply.cause}")
        if reply.count is None:
            return Check("chat", "skip", "The server gives no count of a chat's reused tokens.")
        detail = (
            f"{reply.count.tokens} tokens of parts with `cache_span` were reused, by {reply.count.source}."
        )
        if reply.count.tokens >= self._enough_tokens:
            if reply.count.includes_others:
                return Check("chat", "skip", "Other traffic hides the count of a chat's reused tokens.")
            return Check("chat", "pass", detail, figures={"reused_tokens": reply.count.tokens})
        if reply.fallback_reasons:
            return ran_exactly("chat", reply.fallback_reasons)
        remedy = (
            "Mark spans with `span_starts`, which works here. `cache_span` needs a server that renders chats "
            "with a chat template, and no proxy that drops the key."
        )
        return Check("chat", "fail", detail, remedy)

    @functools.cached_property
    def _reply(self) -> Reply | Problem:
        reply = self._move_documents(CHAT)
        if isinstance(reply, Problem) or (reply.count and not reply.count.includes_others):
            return reply
        second = self._move_documents(RESPONSES)
        if isinstance(second, Problem) or second.count is None:
            return reply
        # In older releases the Responses API goes to any data-parallel rank, so a miss there proves nothing.
        return second if self._server.rank is None or second.count.tokens >= self._enough_tokens else reply

    def _move_documents(self, path: str) -> Reply | Problem:
        """The reply to a chat whose documents are stored, or why the server takes no such chat."""
        first, second = ((text, True) for text in self._documents)
        salt = new_salt()
        takes_chats = False
        try:
            # This caches the template's beginning, so that the next two have the same prefix hit.
            self._server.chat(path, [("Hello.", False)], salt)
            takes_chats = True
            cold = self._server.chat(path, [("Read:", False), first, second], salt)
            warm = self._server.chat(path, [("Now these:", False), second, first], salt, counted=True)
        except Problem as problem:
            # With documents, HTTP 400 means that the template leaves no room for them.
            if problem.status == 400 or (problem.status and not takes_chats):
                return problem
            raise
        if warm.count and warm.count.includes_prefix and cold.count:
            tokens = max(warm.count.tokens - cold.count.tokens, 0)
            return dataclasses.replace(warm, count=Count(tokens, warm.count.source))
        return warm
