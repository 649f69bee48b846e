"""What the span cache should compute, written on `transformers` alone.

Nothing is cached, copied or rotated. Each document follows its own anchor in one long sequence, at the
positions that it has in the prompt, and an attention mask says who sees whom. A token that several passes
compute is there once for each, and a pass sees the latest that is not later than itself.
"""

import contextlib
import functools

import torch
import transformers

from tests.spans.helpers import EFFORT
from tests.spans.passes import default_passes
from vllm_patches.spans.planning import repair


class Reference:
    model_class = transformers.AutoModelForCausalLM

    def __init__(self, model, anchor, revision=None):
        config = transformers.AutoConfig.from_pretrained(model, revision=revision)
        eager = config.model_type in ("gpt_oss", "gptj", "llama4_text")
        self.model = self.model_class.from_pretrained(
            model, revision=revision, dtype=torch.float32, attn_implementation="eager" if eager else "sdpa"
        )
        self.anchor, self.turns = anchor, None

    def logprobs(self, prompt, spans, gap, generated):
        """[len(generated), vocabulary]. `spans` are (start, end); `gap` is a length, a set, or None for the
        default policy."""
        spans, passes = (
            self._by_default(prompt, spans) if gap is None else self._with_gaps(prompt, spans, gap)
        )
        passes.append(dict(enumerate([prompt[-1], *generated[:-1]], len(prompt) - 1)))
        output, _ = self._run([*prompt, *generated[:-1]], spans, passes, len(generated))
        return output.logits[0].log_softmax(-1)

    def _with_gaps(self, prompt, spans, gap):
        spliced = set()
        for start, end in spans:
            redone = range(start, start + gap) if isinstance(gap, int) else gap
            kept = {p for p in range(max(start, 1), min(end, len(prompt) - 1)) if p not in redone}
            size = len(kept) if isinstance(gap, int) else end - start
            # Or it is too short to pay.
            spliced |= kept if size >= 16 and size > len(self.anchor) % 16 else set()
        return spans, [{p: token for p, token in enumerate(prompt) if p not in spliced}]

    def _by_default(self, prompt, spans, effort=EFFORT, turns=None, **changes):
        attend, media = functools.partial(self._attention_received, prompt), self._media(prompt)
        return default_passes(
            prompt, spans, attend, len(self.anchor), effort, turns or self.turns, media, **changes
        )

    def _attention_received(self, prompt, spans, passes, stage):
        """The most attention that the question pays each position, in the later half of the layers."""
        self.model.set_attn_implementation("eager")
        output, positions = self._run(prompt, spans, passes, 1, output_attentions=True)
        self.model.set_attn_implementation("sdpa")
        start, factors = stage.probe.question_start, torch.ones(stage.end)
        for low, high in stage.kept:
            factors[low:high] = repair.WEIGHT_OF_MIDDLE
        later = torch.cat(output.attentions[len(output.attentions) // 2 :])
        weights = (later[:, :, start - stage.end :] * factors[start:, None]).amax((0, 1, 2))
        return torch.zeros(len(prompt)).index_add(0, positions.clamp(min=0), weights)[: stage.end].tolist()

    @torch.no_grad()
    def _run(self, tokens, spans, passes, num_logits, **options):
        def replaced_by(position, after):
            return next((n for n in range(after + 1, len(passes)) if position in passes[n]), len(passes))

        # Token, place in the prompt, place in its own sequence, that sequence, and the passes that see it.
        entries = []
        for number, (start, end) in enumerate(spans, 1):
            for own, token in enumerate([*self.anchor, *tokens[start:end]]):
                position = start - len(self.anchor) + own
                entries.append(
                    (token, position, own, number, 0, replaced_by(position, -1) * (position >= start))
                )
        for number, computed in enumerate(passes):
            entries += [
                (token, p, p, 0, number, replaced_by(p, number)) for p, token in sorted(computed.items())
            ]
        ids, position, own, sequence, first_pass, end_pass = torch.tensor(entries).T
        is_prompt = sequence[:, None] == 0
        in_prompt = (first_pass[None] <= first_pass[:, None]) & (first_pass[:, None] < end_pass[None])
        sees = torch.where(is_prompt, in_prompt, sequence[:, None] == sequence[None])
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
            masks | {"linear_attention": None, "conv": None}
            if getattr(config, "layer_types", None)
            else masks.get("sliding_attention", masks["full_attention"])
        )
        # GPT-J looks positions up in a table, so none may be negative. A common shift changes nothing.
        positions = self._rotary_positions(tokens, spans, position, sequence) + len(self.anchor)
        with self._laid_out(sequence, position, first_pass, end_pass):
            output = self.model(
                ids[None], attention_mask=mask, position_ids=positions, logits_to_keep=num_logits, **options
            )
        return output, position

    def _laid_out(self, sequence, position, first_pass, end_pass):
        """For layers that no mask can tell who sees whom."""
        return contextlib.nullcontext()

    def _media(self, prompt):
        return []

    def _rotary_positions(self, tokens, spans, position, sequence):
        return position[None]

    def repaired_by_default(self, prompt, spans, **options):
        """The positions in spans that the default policy recomputes."""
        in_spans = {position for span in spans for position in range(*span)}
        repaired = set().union(*self._by_default(prompt, spans, **options)[1]) & in_spans
        assert repaired != in_spans, "the default policy would compute this prompt exactly"
        return repaired

    def error(self, output, spans, gap=None):
        """The largest difference in any top log-probability of a vLLM output, at any step."""
        completion = output.outputs[0]
        expected = self.logprobs(list(output.prompt_token_ids), spans, gap, list(completion.token_ids))
        return max(
            abs(found.logprob - row[token].item())
            for step, row in zip(completion.logprobs, expected, strict=True)
            for token, found in step.items()
        )
