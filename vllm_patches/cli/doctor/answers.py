"""The check that this model's answers stay right under the server's policy, in several shapes of prompt."""

from collections import Counter
from collections.abc import Sequence

from vllm_patches.bench import prompts, sets
from vllm_patches.bench.data import Example
from vllm_patches.cli.doctor.report import Check
from vllm_patches.cli.doctor.server import Server, new_salt
from vllm_patches.problem import Problem

SHAPES = {"look-alike": "question last", "question-first": "question first", "tool-result": "tool result"}
QUESTIONS = 6
# Of the right answers. Near ties go either way, so those that are gained count against those that are lost.
_MOST_LOST = 0.15


def stay_right(server: Server) -> Check:
    exact: Counter[str] = Counter()
    spliced: Counter[str] = Counter()
    salt, obstacles = new_salt(), []
    for seed, (name, shape) in enumerate(SHAPES.items()):
        examples = sets.generate(name, QUESTIONS, seed)
        try:
            num_right = _count_right(server, examples, salt, is_marked=False)
            if 2 * num_right < QUESTIONS:
                obstacles.append(f"without spans, the model gets {num_right} of {QUESTIONS} right")
                continue
            # Under another salt, so that these are no prefix hits on the exact ones.
            spliced[shape], exact[shape] = (
                _count_right(server, examples, f"{salt}-marked", is_marked=True),
                num_right,
            )
        except Problem as problem:
            # The template refuses the shape, or the prompt is too long.
            if problem.status != 400:
                raise
            obstacles.append(problem.cause.rstrip("."))
    if not exact:
        return Check("answers", "skip", f"No shape of prompt could be judged: {obstacles[0]}.")
    counts = "; ".join(f"{shape} {spliced[shape]} ({exact[shape]} without spans)" for shape in exact)
    detail = f"Right answers of {QUESTIONS}: {counts}."
    if left_out := [shape for shape in SHAPES.values() if shape not in exact]:
        detail += f" Not judged: {', '.join(left_out)}."
    figures: dict[str, float] = {
        f"{shape.replace(' ', '_')}_{side}": counted[shape]
        for shape in exact
        for side, counted in (("spliced", spliced), ("exact", exact))
    }
    if exact.total() - spliced.total() <= max(_MOST_LOST * exact.total(), 1):
        return Check("answers", "pass", detail, figures=figures)
    remedy = (
        "Use the default policy with more effort, as in --gap-policy-config '{\"effort\": 2}', and measure "
        "it with `vllm-patches bench`."
    )
    return Check("answers", "fail", detail, remedy, figures)


def _count_right(server: Server, examples: Sequence[Example], salt: str, is_marked: bool) -> int:
    """The grammar leaves room for one code alone."""
    return sum(
        one.answers[0]
        in server.answer(prompts.chat(one, is_marked), one.grammar, one.answer_tokens, salt, is_marked)
        for one in examples
    )
