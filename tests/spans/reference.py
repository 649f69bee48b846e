"""What the span cache should compute, written on `transformers` alone.

Nothing is cached, copied or rotated. Each document follows its own anchor in one long sequence, at the
positions that it has in the prompt, and an attention mask says who sees whom.
"""

import torch
import transformers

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

    def attention_received(self, prompt, spans, num_question_tokens):
        """The last layer's attention from the prompt's end to each position, with spans spliced whole."""
        self.model.set_attn_implementation("eager")
        output, positions = self._run(prompt, spans, 0, [0], output_attentions=True)
        self.model.set_attn_implementation("sdpa")
        weights = output.attentions[-1][0, :, -num_question_tokens:].sum((0, 1))
        return torch.zeros(len(prompt)).index_add(0, positions.clamp(min=0), weights)

    @torch.no_grad()
    def _run(self, prompt, spans, gap, generated, **options):
        tokens = [*prompt, *generated[:-1]]
        # Token, place in the prompt, place in its own sequence, that sequence, whether the prompt sees it.
        entries, spliced = [], set()
        for number, (start, end) in enumerate(spans, 1):
            redone = range(start, start + gap) if isinstance(gap, int) else gap
            kept = {p for p in range(max(start, 1), min(end, len(prompt) - 1)) if p not in redone}
            if len(kept) < 16 or len(kept) <= len(self.anchor) % 16:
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

    def _rotary_positions(self, tokens, spans, position, sequence):
        return position[None]

    def repaired_by_default(self, prompt, spans):
        """The positions that the default policy recomputes, where it scores the last layer alone."""
        probe = repair.plan_probe(spans, len(prompt), 1.0)
        assert probe, "the default policy would not probe this prompt"
        scores = self.attention_received(prompt, spans, len(prompt) - probe.question_start)
        return {position for run in repair.choose_gaps(probe, scores.tolist()) for position in range(*run)}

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
