"""The default policy on a hybrid model, as a list of passes."""

from vllm_patches.spans.planning import question, repair
from vllm_patches.spans.planning.intervals import difference, union
from vllm_patches.spans.planning.policies import QueryAware
from vllm_patches.spans.planning.segments import places
from vllm_patches.spans.planning.staging import Prompt, Stager
from vllm_patches.spans.prompt.markers import Marked


def chained_passes(tokens, spans, attend, num_anchor_tokens, effort, lead_in, turns=None):
    """The spans that are spliced, and the one pass that counts. It computes all that is not spliced."""
    stager = Stager(num_anchor_tokens, num_anchor_tokens, False, turns or question.Turns())
    staged = stager.plan(QueryAware(effort), Prompt(tokens, [Marked(*span) for span in spans]))
    spans = places(staged.spans)

    def all_but(spliced):
        return {p: tokens[p] for one in difference([(0, len(tokens))], spliced) for p in range(*one)}

    if not staged.stages:
        return spans, [all_but(difference(spans, union([(0, 1)], repair.heads(spans))))]
    probe = staged.stages[0].probe._replace(texts=(), lead_in=lead_in)
    probing = all_but(probe.candidates) | dict(enumerate(probe.echo, probe.question_start))
    gaps = repair.choose_gaps(
        probe, attend(spans, [probing], staged.stages[0]._replace(probe=probe, kept=()))
    )
    return spans, [all_but([] if gaps is None else difference(probe.candidates, gaps))]
