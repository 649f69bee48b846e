"""The checks that stored documents are reused, and what that saves."""

import functools
from collections.abc import Callable, Collection
from statistics import median

from vllm_patches.cli.doctor.prompts import MovedDocuments
from vllm_patches.cli.doctor.report import Check
from vllm_patches.cli.doctor.server import Count, Reply, Server, new_salt
from vllm_patches.spans.fallbacks import FallbackReason

_ROUNDS = 3
_DESCRIPTIONS = {reason.label: reason.description for reason in FallbackReason}


def _causes(reasons: Collection[str]) -> str:
    unknown = "This version of doctor does not know that reason."
    return " ".join(f"`{reason}`: {_DESCRIPTIONS.get(reason, unknown)}" for reason in sorted(reasons))


def ran_exactly(name: str, reasons: Collection[str]) -> Check:
    """The failure of a check whose requests the server counted as fallbacks."""
    remedy = "Remove that cause, or serve without spans. The server's log has more, after `span_cache:`."
    return Check(name, "fail", f"The server computes marked requests exactly. {_causes(reasons)}", remedy)


class Reuse:
    """Stores two documents, and sends them again in the other order."""

    def __init__(self, server: Server, documents: MovedDocuments) -> None:
        self._server, self._documents = server, documents
        self._prompts = [documents.swapped(number) for number in range(_ROUNDS)]
        salt = new_salt()
        server.complete([documents.first()], salt, documents.marks)
        # These come one after another, since any other request could evict the documents from a small pool.
        self.warm = [server.complete([one], salt, documents.marks, counted=True) for one in self._prompts]
        self._with_servers_policy = [
            server.complete(
                [documents.swapped(_ROUNDS + number)], salt, documents.marks_without_gap, counted=True
            )
            for number in range(_ROUNDS)
        ]

    @functools.cached_property
    def cold(self) -> list[Reply]:
        return [self._server.complete([one], new_salt(), self._documents.marks) for one in self._prompts]

    def moved_documents_are_reused(
        self, markers_change_answers: Callable[[], bool], count_in_chat: Callable[[], Count | None]
    ) -> Check:
        """Goes by the best evidence that the server gives. The arguments send requests, so only if needed."""
        counts = [reply.count for reply in self.warm if reply.count]
        if own := [count for count in counts if not count.includes_others]:
            return self._by_count(max(own, key=lambda count: count.tokens))
        # What follows could come of other clients' requests, or of chance. So first: are ours spliced at all?
        if not markers_change_answers():
            return self._failure("Marked requests get the same answers as unmarked ones.")
        # With one rank, whoever's tokens were reused, it is the same cache that reused them.
        if counts and self._server.rank is None:
            return self._by_count(min(counts, key=lambda count: count.tokens))
        if count := count_in_chat():
            detail = f"Spans are spliced, and {count.tokens} moved tokens were reused, by {count.source}."
            return Check("reuse", "pass", detail, figures={"reused_tokens": count.tokens})
        return self._by_time()

    def gap_policy_leaves_something(self) -> Check:
        """The other checks name their own gap, which takes the place of the server's policy."""
        reply, total = self._with_servers_policy[0], 2 * self._documents.length
        if FallbackReason.GAP_POLICY.label in reply.fallback_reasons:
            return ran_exactly("gap policy", [FallbackReason.GAP_POLICY.label])
        if reply.count is None or reply.count.includes_others:
            return Check("gap policy", "skip", "The server gives no count for a single request.")
        figures: dict[str, float] = {"reused_tokens": reply.count.tokens, "span_tokens": total}
        detail = f"With the server's own policy, {reply.count.tokens} of {total} span tokens were reused."
        if reply.count.tokens:
            return Check("gap policy", "pass", detail, figures=figures)
        if reply.fallback_reasons:
            detail += f" {_causes(reply.fallback_reasons)}"
            return Check("gap policy", "note", detail, figures=figures)
        remedy = f"If your documents are no longer than {self._documents.length} tokens, shorten the gap."
        return Check("gap policy", "note", detail, remedy, figures)

    def first_token(self) -> Check:
        unmarked = [self._server.complete([one], new_salt()) for one in self._prompts]
        marks = self._documents.marks_without_gap
        new = [self._server.complete([one], new_salt(), marks) for one in self._prompts]
        warm, cold, exact = map(_median_seconds, (self._with_servers_policy, new, unmarked))
        change = f"{exact / warm:.1f}x sooner" if warm <= exact else f"{warm / exact:.1f}x later"
        detail = (
            f"{change}: {warm * 1000:.0f} ms warm, {exact * 1000:.0f} ms unmarked, {cold * 1000:.0f} ms cold "
            f"(2 documents of {self._documents.length} tokens, the server's policy)."
        )
        figures = {"warm_seconds": warm, "cold_seconds": cold, "unmarked_seconds": exact}
        return Check("first token", "note", detail, figures={**figures, "speed_up": exact / warm})

    def _by_count(self, count: Count) -> Check:
        expected = self._documents.reusable_tokens
        if count.includes_others:
            detail = f"Spans are spliced. With other traffic, {count.source} counted {count.tokens} reused "
            detail += f"tokens while {expected} were moved."
        else:
            detail = f"{count.tokens} of {expected} moved tokens were reused, by {count.source}."
        # A small or busy pool may have evicted one of the two documents.
        if 2 * count.tokens < expected:
            return self._failure(detail)
        figures: dict[str, float] = {"reused_tokens": count.tokens, "moved_tokens": expected}
        return Check("reuse", "pass", detail, figures=figures)

    def _by_time(self) -> Check:
        warm, cold = _median_seconds(self.warm), _median_seconds(self.cold)
        detail = (
            "Spans are spliced, but the server gives no count for a single request. Stored documents took "
        )
        detail += f"{warm * 1000:.0f} ms, and new ones {cold * 1000:.0f} ms."
        always_sooner = max(reply.seconds for reply in self.warm) < min(reply.seconds for reply in self.cold)
        if always_sooner and 1.3 * warm < cold:
            return Check("reuse", "pass", detail)
        remedy = "Start the server with --enable-prompt-tokens-details, and run doctor again."
        return Check("reuse", "unknown", detail, remedy)

    def _failure(self, seen: str) -> Check:
        # A reason that rose during only some of our requests is another client's.
        if reasons := frozenset.intersection(*(reply.fallback_reasons for reply in self.warm)):
            return ran_exactly("reuse", reasons)
        if not self._server.checks_markers():
            remedy = (
                "Install vllm-patches beside vLLM 0.30 or newer, and start it with "
                "`VLLM_PATCHES_SPAN_CACHE=1 vllm serve MODEL`. If you did, run `vllm-patches status` there "
                "with the same variables, and check that no proxy drops `vllm_xargs`."
            )
            return Check(
                "reuse", "fail", f"The span cache is not on: the server ignores markers. {seen}", remedy
            )
        remedy = (
            "Look for a warning after `span_cache:` in the server's log. If there is none, stored "
            "documents are being lost: give the KV cache more memory, or give the address of one replica "
            "and not of a load balancer."
        )
        return Check("reuse", "fail", f"The span cache is on, but has no effect. {seen}", remedy)


def _median_seconds(replies: list[Reply]) -> float:
    return median(reply.seconds for reply in replies)
