"""A toy with Mamba-2 and attention layers, and the records that it is trained to recall.

A document is random filler with a name and, later, a code. A question asks for a name's code.
"""

import random
from pathlib import Path

import torch
import transformers

from tests.spans.helpers import Case, Doc

BOS, ASK, CODE = 1, 3, 4
FILLER, NAMES, CODES = range(10, 400), range(400, 412), range(432, 448)
DOCUMENTS, LENGTH = 6, 256
# How many tokens the code stands behind its name. With None, the name is the document's title.
SHAPES = {"near": (2, 6), "at the top": None, "far": (7, 16), "very far": (17, 48)}
# It begins on bare records, until its loss is this low.
_HAS_UNDERSTOOD, _MOST_FIRST_STEPS = 0.1, 3000
# Then: steps, prompts in each, and the longest document.
_CURRICULUM = ((200, 32, 8), (600, 16, 32), (400, 4, 192))
_CONFIG = {
    **{"vocab_size": 512, "hidden_size": 64, "intermediate_size": 64, "shared_intermediate_size": 64},
    **{"num_hidden_layers": 4, "layer_types": ["mamba", "attention"] * 2, "num_local_experts": 0},
    **{"num_attention_heads": 2, "num_key_value_heads": 2, "attention_multiplier": 32**-0.5},
    **{
        "mamba_n_heads": 4,
        "mamba_d_head": 16,
        "mamba_expand": 1,
        "mamba_d_state": 16,
        "mamba_chunk_size": 32,
    },
    **{"position_embedding_type": "nope", "max_position_embeddings": 4096, "initializer_range": 0.1},
    **{"bos_token_id": BOS, "eos_token_id": 2, "pad_token_id": 0, "tie_word_embeddings": True},
}


def _document(rng: random.Random, name: int, code: int, length: int, distance: tuple[int, int] | None) -> Doc:
    tokens = Doc(rng.choices(FILLER, k=length))
    behind = rng.randint(*distance) if distance else rng.randrange(2, length)
    start = rng.randrange(length - behind) if distance else 0
    tokens[start], tokens[start + behind - 1], tokens[start + behind] = name, CODE, code
    return tokens


def _records(rng: random.Random) -> list[tuple[int, int]]:
    return list(zip(rng.sample(NAMES, DOCUMENTS), rng.sample(CODES, DOCUMENTS), strict=True))


def question(rng: random.Random, shape: str) -> tuple[Case, int]:
    """A prompt and its answer."""
    records = _records(rng)
    documents = [_document(rng, *record, LENGTH, SHAPES[shape]) for record in records]
    name, code = rng.choice(records)
    return Case.of([BOS, *rng.choices(FILLER, k=2)], *documents, [*rng.choices(FILLER, k=8), ASK, name]), code


def _lesson(rng: random.Random, lengths: list[int]) -> tuple[list[int], list[int]]:
    """The tokens, which end in a question about each document, and those questions' answers."""
    records, tokens = _records(rng), [BOS]
    for record, length in zip(records, lengths, strict=True):
        tokens += _document(rng, *record, length, (2, rng.choice([min(6, length - 1), length - 1])))
    rng.shuffle(records)
    tokens += [token for name, _ in records for token in (rng.choice(FILLER), ASK, name)]
    return tokens, [code for _, code in records]


def train(folder: Path, seed: int) -> None:
    rng = random.Random(seed)
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model("granitemoehybrid", **_CONFIG)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for mixer in (layer.mamba for layer in model.model.layers if layer.mamba):
        # As in trained models, some heads remember for long.
        mixer.dt_bias.data = torch.linspace(-4, 0, len(mixer.dt_bias))
    optimiser = torch.optim.AdamW(model.parameters(), 3e-3, betas=(0.9, 0.98))

    def learn(batch: int, longest: int) -> float:
        lengths = [rng.randint(3, longest) for _ in range(DOCUMENTS)]
        lessons = [_lesson(rng, rng.sample(lengths, DOCUMENTS)) for _ in range(batch)]
        tokens, answers = map(torch.tensor, zip(*lessons, strict=True))
        logits = model(tokens, logits_to_keep=3 * DOCUMENTS, use_cache=False).logits[:, 2::3]
        loss = torch.nn.functional.cross_entropy(logits.transpose(1, 2), answers)
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimiser.step()
        return loss.item()

    # For some hundreds of steps it only guesses among the codes that it has seen.
    for _ in range(_MOST_FIRST_STEPS):
        if learn(32, 3) < _HAS_UNDERSTOOD:
            break
    for number, (steps, batch, longest) in enumerate(_CURRICULUM):
        for step in range(steps):
            if number == len(_CURRICULUM) - 1:
                optimiser.param_groups[0]["lr"] = 1e-3 * (1 - step / steps)
            loss = learn(batch, longest)
        print(f"{steps} steps on documents of up to {longest} tokens: loss {loss:.3f}", flush=True)
    if loss > _HAS_UNDERSTOOD:
        raise SystemExit("The toy has not learnt to recall. Try another seed.")
    model.save_pretrained(folder)
