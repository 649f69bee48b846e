"""The default policy as a list of passes, for the references that say what they should compute."""

from tests.spans.helpers import EFFORT, Case, text
from vllm_patches.spans.planning import question, repair
from vllm_patches.spans.planning.intervals import difference, union
from vllm_patches.spans.planning.media import Media
from vllm_patches.spans.planning.policies import QueryAware
from vllm_patches.spans.planning.segments import places
from vllm_patches.spans.planning.staging import Prompt, Stager
from vllm_patches.spans.prompt.markers import Marked

# A chat template for models without a tokenizer. `helpers.text` has none of its tokens.
TURNS = question.Turns(opening=[7, 8], closing=[7], reply=[7, 9])


def first_turn(*parts):
    return Case.of(text("system", 3), TURNS.opening, *parts, TURNS.reply)


def next_turn(case, answer, *parts):
    added = Case.of([*case.tokens, *answer], TURNS.opening, *parts, TURNS.reply)
    return Case(added.tokens, case.spans + added.spans)


def default_passes(tokens, spans, attend, num_anchor_tokens, effort=EFFORT, turns=None, media=(), **changes):
    """The spans that the default policy splices, and each pass in turn, as {position: token}.

    `attend(spans, passes, stage)` gives the scores of the last of these passes.
    """
    stager = Stager(num_anchor_tokens, num_anchor_tokens % 16, turns=turns or question.Turns())
    prompt = Prompt(tokens, [Marked(*span) for span in spans], media=[Media(*one, "") for one in media])
    staged = stager.plan(QueryAware(effort), prompt)
    spans, passes, reached, earlier, unrepaired = places(staged.spans), [], 0, [], []
    spliced = difference(places(staged.unprobed), union([(0, 1)], repair.heads(spans)))

    def compute(intervals):
        passes.append({position: tokens[position] for one in intervals for position in range(*one)})

    for stage in staged.stages:
        probe = stage.probe._replace(**changes)
        compute(difference([(reached, stage.end)], union(spliced, probe.candidates)))
        passes[-1] |= dict(enumerate(probe.echo, probe.question_start))
        gaps = repair.choose_gaps(probe, attend(spans, passes, stage), earlier, unrepaired)
        gaps = [(stage.start, stage.end)] if gaps is None else gaps
        compute(stage.recomputed(gaps))
        earlier, unrepaired = earlier + probe.stretches, difference(unrepaired + probe.stretches, gaps)
        reached = stage.end
    compute(difference([(reached, len(tokens))], spliced))
    return spans, passes
