"""What the span cache should compute, written on `transformers` alone.

Nothing is cached, copied or rotated. Each document follows its own anchor in one long sequence, at the
positions that it has in the prompt, and an attention mask says who sees whom.
"""

import torch
import transformers

from tests.spans.helpers import EFFORT, planned_probe
from vllm_patches.spans.planning import repair


class Reference:
    model_class = transformers.AutoModelForCausalLM

    def __init__(self, model, anchor, revision=None):
        config = transformers.AutoConfig.from_pretrained(model, revision=revision)
        eager = config.model_type in ("gpt_oss", "gptj", "llama4_text")
        self.model = self.model_class.from_pretrained(
            model, revision=revision, dtype=torch.float32, attn_implementation="eager" if eager else "sdpa"
        )
        self.anchor = anchor

    def logprobs(self, prompt, spans, gap, generated):
        """[len(generated), vocabulary]. `spans` are (start, end); `gap` is a length or a set."""
        return self._run(prompt, spans, gap, generated)[0].logits[0].log_softmax(-1)

    def attention_received(self, prompt, spans, probe):
        """The most attention that the question pays each position, in the later half of the layers."""
        start = probe.question_start
        echoed = [*prompt[:start], *probe.echo, *prompt[start + len(probe.echo) :]]
        self.model.set_attn_implementation("eager")
        output, positions = self._run(echoed, spans, range(start, len(prompt)), [0], output_attentions=True)
        self.model.set_attn_implementation("sdpa")
        later = torch.cat(output.attentions[len(output.attentions) // 2 :])
        weights = later[:, :, start - len(prompt) :].amax((0, 1, 2))
        return torch.zeros(len(prompt)).index_add(0, positions.clamp(min=0), weights)

    @torch.no_grad()
    def _run(self, prompt, spans, gap, generated, **options):
        tokens = [*prompt, *generated[:-1]]
        # Token, place in the prompt, place in its own sequence, that sequence, whether the prompt sees it.
        entries, spliced = [], set()
        for number, (start, end) in enumerate(spans, 1):
            redone = range(start, start + gap) if isinstance(gap, int) else gap
            kept = {p for p in range(max(start, 1), min(end, len(prompt) - 1)) if p not in redone}
            size = len(kept) if isinstance(gap, int) else end - start
            if size < 16 or size <= len(self.anchor) % 16:
                continue  # too short to pay
            spliced |= kept
            for own, token in enumerate([*self.anchor, *prompt[start:end]]):
                position = start - len(self.anchor) + own
                entries.append((token, position, own, number, position in kept))
        entries += [(token, p, p, 0, True) for p, token in enumerate(tokens) if p not in spliced]
        ids, position, own, sequence, in_prompt = torch.tensor(entries).T
        is_prompt = sequence[:, None] == 0
        sees = torch.where(is_prompt, in_prompt[None].bool(), sequence[:, None] == sequence[None])
        sees &= position[:, None] >= position[None]

        config = self.model.config.get_text_config()
        masks = {"full_attention": sees}
        if window := getattr(config, "sliding_window", None):
            masks["sliding_attention"] = sees & (position[:, None] - window < position[None])
        if size := getattr(config, "attention_chunk_size", None):
            masks["chunked_attention"] = sees & (
                own[:, None] // size == torch.where(is_prompt, position, own) // size
            )
        masks = {kind: torch.where(mask, 0.0, -1e30)[None, None] for kind, mask in masks.items()}
        mask = (
            masks
            if getattr(config, "layer_types", None)
            else masks.get("sliding_attention", masks["full_attention"])
        )
        # GPT-J looks positions up in a table, so none may be negative. A common shift changes nothing.
        positions = self._rotary_positions(tokens, spans, position, sequence) + len(self.anchor)
        output = self.model(
            ids[None], attention_mask=mask, position_ids=positions, logits_to_keep=len(generated), **options
        )
        return output, position

    def _media(self, prompt):
        return []

    def _rotary_positions(self, tokens, spans, position, sequence):
        return position[None]

    def repaired_by_default(self, prompt, spans, effort=EFFORT, turns=None, **changes):
        """The positions in spans that the default policy recomputes."""
        in_spans = {position for span in spans for position in range(*span)}
        if not (probe := planned_probe(prompt, spans, effort, turns, self._media(prompt))):
            return {position for head in repair.heads(spans) for position in range(*head)}
        scores = self.attention_received(prompt, spans, probe).tolist()
        gaps = repair.choose_gaps(probe._replace(**changes), scores)
        assert gaps, "the default policy would compute this prompt exactly"
        displaced = (probe.question_start, len(prompt))
        return {position for run in (*gaps, displaced) for position in range(*run)} & in_spans

    def error(self, output, spans, gap=None):
        """The largest difference in any top log-probability of a vLLM output, at any step."""
        if gap is None:
            gap = self.repaired_by_default(list(output.prompt_token_ids), spans)
        completion = output.outputs[0]
        expected = self.logprobs(list(output.prompt_token_ids), spans, gap, list(completion.token_ids))
        return max(
            abs(found.logprob - row[token].item())
            for step, row in zip(completion.logprobs, expected, strict=True)
            for token, found in step.items()
        )
