"""The checks that compare answers.

No fixed tolerance suits both a large model in fp8 and a tiny one in float32. So each distance is held against
two that are measured on this server, with unmarked requests: what rounding does, and what other text does.
"""

from collections.abc import Sequence

from vllm_patches.cli.doctor.distance import Answer, distance
from vllm_patches.cli.doctor.prompts import Probes
from vllm_patches.cli.doctor.report import REPORT_A_BUG, Check
from vllm_patches.cli.doctor.server import Markers, Server, new_salt
from vllm_patches.problem import Problem
from vllm_patches.spans.fallbacks import FallbackReason


class Accuracy:
    def __init__(self, server: Server, probes: Probes) -> None:
        self._server, self._probes = server, probes
        salt = new_salt()
        self._exact = server.complete(probes.plain, salt).answers
        # The repeat is a prefix hit, which takes the same sums in another order.
        self._rounding = distance(self._exact, server.complete(probes.plain, salt).answers)
        self._other_text = self._from_exact(probes.with_other_text)
        if self._other_text <= 1.5 * self._rounding:
            raise Problem(
                f"Without spans, other text moves the answer by {self._other_text:.2g}, and asking again by "
                f"{self._rounding:.2g}, so answers cannot be compared.",
                "Check that the model gives sensible answers without the span cache.",
            )
        # Rounding varies with the batch, so what was measured of it may be far too little.
        self._tolerance = min(max(4 * self._rounding, 0.2 * self._other_text), 0.6 * self._other_text)

    def markers_change_answers(self) -> bool:
        least = min(max(3 * self._rounding, 0.05 * self._other_text), self._tolerance)
        return any(self._from_exact(self._probes.plain, marks) > least for marks in self._probes.cut_off)

    def warm_equals_cold(self, warm: Sequence[Answer], cold: Sequence[Answer]) -> Check:
        fault = "The answer depends on whether the documents were stored already."
        return self._equal("warm = cold", distance(warm, cold), fault)

    def full_gap_equals_unmarked(self) -> Check:
        apart = self._from_exact(self._probes.plain, self._probes.with_full_gap)
        return self._equal(
            "full gap = exact", apart, "Recomputing whole spans does not give the exact answer."
        )

    def splice_reads_the_right_kv(self) -> Check:
        """Wrong KV is as wrong warm as cold, but it moves the answer about as far as other text does.

        Right KV moves it no further than another lead does, since that is all that the stored copy has seen.
        """
        if self._server.metrics.has_recurrent_layers:
            detail = "Recurrent layers skip spliced text, which moves this check's answer as wrong KV would."
            return Check("spliced KV", "skip", detail)
        reply = self._server.complete(self._probes.plain, new_salt(), self._probes.second_half, counted=True)
        spliced = distance(self._exact, reply.answers)
        # The reason alone may be another client's.
        is_unmoved = spliced <= max(3 * self._rounding, 1e-4 * self._other_text)
        if is_unmoved and FallbackReason.SPANS_TOO_SHORT.label in reply.fallback_reasons:
            return Check("spliced KV", "skip", "The server took this check's spans for too short to splice.")
        other_lead, other_text = self._from_exact(self._probes.with_other_lead), self._other_text
        # Any context at all upsets a model with random weights, so it can pass here but not fail.
        too_sensitive = other_lead > 0.6 * other_text
        limit = 0.6 * other_text if too_sensitive else (other_lead + other_text) / 2
        figures = {"distance": spliced, "limit": limit, "other_lead": other_lead, "other_text": other_text}
        if too_sensitive and spliced > limit:
            detail = (
                f"Another lead moves this model's answer by {other_lead:.2g} and other text by "
                f"{other_text:.2g}: too alike to tell right KV from wrong."
            )
            return Check("spliced KV", "skip", detail, figures=figures)
        detail = (
            f"{spliced:.2g} from the exact answer (limit {limit:.2g}; other text gives {other_text:.2g})."
        )
        if spliced <= limit:
            return Check("spliced KV", "pass", detail, figures=figures)
        detail += " The splice reads wrong KV, or puts it at the wrong position."
        return Check("spliced KV", "fail", detail, REPORT_A_BUG, figures)

    def _equal(self, name: str, apart: float, fault: str) -> Check:
        figures = {"distance": apart, "limit": self._tolerance, "rounding": self._rounding}
        detail = f"{apart:.2g} apart (limit {self._tolerance:.2g}; rounding gives {self._rounding:.2g})."
        if apart <= self._tolerance:
            return Check(name, "pass", detail, figures=figures)
        return Check(name, "fail", f"{detail} {fault}", REPORT_A_BUG, figures)

    def _from_exact(self, prompts: Sequence[list[int]], marks: Markers | None = None) -> float:
        return distance(self._exact, self._server.complete(prompts, new_salt(), marks).answers)
