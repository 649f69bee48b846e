"""Rules for a hybrid model's recurrent layers, on a toy that is trained here, in two or three minutes.

python -m benchmarks.toy_hybrid [rules] [engine] [--seed 1] [--questions 100]

`rules` compares them in plain torch. `engine` counts the span cache's right answers on vLLM.
"""

import argparse
import random
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.toy_hybrid import toy
from tests.spans import helpers
from tests.spans.helpers import Case
from tests.spans.models.recurrent.reference import ChainReference

Questions = dict[str, list[tuple[Case, int]]]
LEAST_KEPT = 0.95


class FromFinalState(ChainReference):
    """The text after the last span goes on from the state in which that span was stored."""

    def _chains_of_a_pass(
        self, read: Tensor, own: Tensor, sequence: Tensor, position: Tensor
    ) -> list[tuple[Tensor, Tensor]]:
        stored = (sequence == sequence.max()).nonzero()[:, 0]
        is_after = position[read] > position[stored].max()
        return [(read[~is_after], own), (torch.cat([stored, read[is_after]]), own)]


def show(label: str, questions: Questions, answer: Callable[[Case], int]) -> list[bool]:
    right = {shape: [answer(case) == code for case, code in some] for shape, some in questions.items()}
    print(f"{label:46}", *(f"{sum(one):10}" for one in right.values()), flush=True)
    return [verdict for one in right.values() for verdict in one]


def compare_rules(folder: Path, questions: Questions) -> None:
    def rule(label: str, kind: type[ChainReference], gap: int | None, lead_in: int = 0) -> None:
        reference = kind(folder, [toy.BOS])
        reference.lead_in = lead_in

        def answer(case: Case) -> int:
            return int(reference.logprobs(case.tokens, case.spans, gap, [0]).argmax())

        show(label, questions, answer)

    rule("full prefill", ChainReference, toy.LENGTH)
    rule("the chain, nothing repaired", ChainReference, 0)
    rule("the chain", ChainReference, None)
    rule("the chain, from the last span's stored state", FromFinalState, None)
    for lead_in in (16, 32, 48):
        rule(f"the chain, with a lead-in of {lead_in}", ChainReference, None, lead_in)


def keeps_answers(folder: Path, questions: Questions) -> bool:
    env = helpers.ENVIRONMENT | {"VLLM_V1_SPANS_RECURRENT": "force", "VLLM_LOGGING_LEVEL": "ERROR"}
    with helpers.engine(str(folder), env, gap_policy_name="query_aware") as llm:
        exact, spliced = (
            show(label, questions, lambda case, marked=marked: _answer(llm, case, marked))
            for label, marked in (("vLLM, exactly", False), ("vLLM, with spans", True))
        )
        num_exact, recomputed = helpers.counter(llm, "fallbacks"), helpers.counter(llm, "recomputed_tokens")
    kept = sum(one and other for one, other in zip(exact, spliced, strict=True))
    share = recomputed / (len(exact) * toy.DOCUMENTS * toy.LENGTH)
    print(
        f"Kept {kept} of {sum(exact)}, recomputed {share:.0%} of the documents; {num_exact:.0f} ran exactly."
    )
    return kept >= LEAST_KEPT * sum(exact)


def _answer(llm: object, case: Case, marked: bool) -> int:
    return case.run(llm, marked=marked, max_tokens=1, logprobs=None).outputs[0].token_ids[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=["rules", "engine"])
    parser.add_argument("--seed", type=int, default=1, help="of the weights and the questions")
    parser.add_argument("--questions", type=int, default=100, help="of each shape")
    arguments = parser.parse_args()
    folder, rng = Path("build", f"toy-hybrid-{arguments.seed}"), random.Random(f"asked {arguments.seed}")
    if not folder.exists():
        toy.train(folder, arguments.seed)
    questions = {one: [toy.question(rng, one) for _ in range(arguments.questions)] for one in toy.SHAPES}
    print(
        f"{f'Right of {arguments.questions}, by where the name is':46}", *(f"{one:>10}" for one in questions)
    )
    if "rules" in arguments.parts:
        compare_rules(folder, questions)
    return int("engine" in arguments.parts and not keeps_answers(folder, questions))


if __name__ == "__main__":
    sys.exit(main())
