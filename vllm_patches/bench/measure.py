"""The measurements: stock vLLM first, then each gap and policy, on one engine."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tqdm import tqdm

from vllm_patches.bench import modes, recomputation, scores
from vllm_patches.bench.data import ANSWER_TOKENS, BenchError, Example
from vllm_patches.bench.engine import Engine
from vllm_patches.bench.modes import Mode, Policy, name
from vllm_patches.bench.scores import Estimate, estimate
from vllm_patches.spans.prompt.builder import Prompt

Row = dict[str, Any]
# Flat, because a Python object for each token of the vocabulary takes longer than a small model's step.
_WHOLE_DISTRIBUTION: dict[str, Any] = {"logprobs": -1, "flat_logprobs": True, "detokenize": False}


@dataclass
class Answers:
    """`first_tokens` has the log-probabilities of each answer's first token, if they were asked for."""

    texts: list[str]
    first_tokens: list[Any]
    throughput: Estimate | None
    reused: Estimate | None
    recomputed: Estimate | None
    computed: Estimate | None


def compare(
    engine: Engine, examples: Sequence[Example], compared: Sequence[Policy | int], timed: int, batch: int
) -> list[Row]:
    """A row for stock vLLM, and one for each of `compared`. Nothing is timed if `timed` is 0."""
    # A prompt that is too long is refused before anything is timed.
    _prompts(engine, examples)
    seconds = _times(engine, examples[:timed], compared)
    stock = answer(engine, examples, None, batch, timed=bool(timed))
    rows = [_row(examples, None, stock, None)]
    for mode in compared:
        found = answer(engine, examples, mode, batch, timed=bool(timed))
        rows.append(_row(examples, mode, found, stock))
    for each, row in zip((None, *compared), rows, strict=True):
        for kind in ("cold", "warm", "floor"):
            row[f"{kind}_seconds"] = estimate(seconds[name(each), kind])
        row["warm_speed_up"] = estimate(seconds[name(None), "warm"], per=seconds[name(each), "warm"])
    return rows


def score(
    engine: Engine,
    examples: Sequence[Example],
    mode: Mode | str,
    stock: Answers | None = None,
    batch: int = 4,
) -> Row:
    """One untimed row, for a gap length, a policy as `--policies` takes it, or None for stock vLLM.

    The cache is left as it is, so documents are computed once for all calls. The comparisons with stock vLLM
    are made only if `stock` is given, from `stock_answers` on the same examples.
    """
    if stock and len(stock.texts) != len(examples):
        raise BenchError(f"stock has {len(stock.texts)} answers, for {len(examples)} questions")
    chosen = modes.policy(mode) if isinstance(mode, str) else mode
    found = answer(engine, examples, chosen, batch, timed=False, distributions=stock is not None)
    return _row(examples, chosen, found, stock)


def stock_answers(engine: Engine, examples: Sequence[Example], batch: int = 4) -> Answers:
    """What `score` compares with. It can be pickled, and used with a later engine on the same model."""
    return answer(engine, examples, None, batch, timed=False)


def right(examples: Sequence[Example], texts: Sequence[str]) -> list[bool | None]:
    """For each question, whether its answer is right. None where the data has no answer."""
    return [
        scores.is_right(text, one.answers, one.wrong_answers) if one.answers else None
        for one, text in zip(examples, texts, strict=True)
    ]


def answer(
    engine: Engine,
    examples: Sequence[Example],
    gap: Mode,
    batch: int,
    timed: bool = True,
    distributions: bool = True,
) -> Answers:
    """All the questions, `batch` at a time. Only a timed run empties the cache first."""
    prompts, tokens = _prompts(engine, examples), _answer_tokens(examples)
    grammars = [one.grammar for one in examples]
    # vLLM returns a distribution with every token or with none, and that would slow a timed answer.
    # So a timed run asks again for the first token alone, when the prompts are prefix hits. So does a run
    # with a grammar, which would narrow the distribution.
    ask_again = distributions and (any(grammars) or (timed and tokens > 1))
    sampling = _WHOLE_DISTRIBUTION if distributions and not ask_again else {}
    texts: list[str] = []
    first_tokens: list[Any] = []
    cached: list[int] = []
    sizes, seconds, counts = [], [], []
    with engine.mode(gap), tqdm(total=len(prompts), desc=f"answers, {name(gap)}") as progress:
        if timed:
            engine.forget()
        for start in range(0, len(prompts), batch):
            some = prompts[start : start + batch]
            with recomputation.counting(engine.scheduler.span_cache.stats, some) as count:
                outputs, took = engine.run(
                    some, gap, grammars[start : start + batch], max_tokens=tokens, **sampling
                )
            texts += map(engine.text, outputs)
            cached += [output.num_cached_tokens for output in outputs]
            sizes.append(len(some))
            seconds.append(took)
            counts.append(count)
            if ask_again:
                outputs, _ = engine.run(some, gap, **_WHOLE_DISTRIBUTION)
            if distributions:
                first_tokens += map(_first_distribution, outputs)
            progress.update(len(some))
    return Answers(
        texts,
        first_tokens,
        throughput=estimate(sizes, per=seconds) if timed else None,
        reused=estimate(cached, per=[len(one.token_ids) for one in prompts]) if timed else None,
        recomputed=estimate([c.recomputed_tokens for c in counts], per=[c.document_tokens for c in counts]),
        computed=estimate([c.computed_tokens for c in counts], per=[c.prompt_tokens for c in counts]),
    )


def _prompts(engine: Engine, examples: Sequence[Example]) -> list[Prompt]:
    prompts, answer_tokens = [engine.prompt(example) for example in examples], _answer_tokens(examples)
    for example, prompt in zip(examples, prompts, strict=True):
        if len(prompt.token_ids) + answer_tokens > engine.scheduler.max_model_len:
            raise BenchError(
                f"the prompt for {example.question!r} has {len(prompt.token_ids)} tokens, and "
                f"with its answer must fit in {engine.scheduler.max_model_len}"
            )
    return prompts


def _answer_tokens(examples: Sequence[Example]) -> int:
    return max((example.answer_tokens for example in examples), default=ANSWER_TOKENS)


def _row(examples: Sequence[Example], mode: Mode, found: Answers, stock: Answers | None) -> Row:
    distributions = list(zip(stock.first_tokens, found.first_tokens, strict=True)) if stock else []
    texts = list(zip(stock.texts, found.texts, strict=True)) if stock else []
    answered, verdicts = zip(found.texts, examples, strict=True), right(examples, found.texts)
    return {
        "name": name(mode),
        "gap": mode if isinstance(mode, int) else None,
        "policy": mode.name if isinstance(mode, Policy) else None,
        "right_answers": estimate([verdict for verdict in verdicts if verdict is not None]),
        "answer_agreement": estimate([a == b for a, b in texts]),
        "first_token_kl": estimate([scores.kl(*pair) for pair in distributions]),
        "top_token_agreement": estimate([a.argmax() == b.argmax() for a, b in distributions]),
        "answer_f1": estimate([scores.f1(text, one.answers) for text, one in answered if one.answers]),
        "tokens_recomputed": found.recomputed,
        "tokens_computed": found.computed,
        "requests_per_second": found.throughput,
        "tokens_reused": found.reused,
        "answers": found.texts,
        "right": verdicts,
    }


def _times(
    engine: Engine, examples: Sequence[Example], compared: Sequence[Policy | int]
) -> dict[tuple[str, str], list[float]]:
    """By mode's name and kind. Cold is an empty cache. Warm is the same documents, behind other text."""
    seconds: dict[tuple[str, str], list[float]] = defaultdict(list)
    if not examples:
        return seconds
    # Kernels are compiled, and memory is touched, on first use. A policy may have kernels of its own.
    for mode in compared:
        if mode is compared[0] or isinstance(mode, Policy):
            with engine.mode(mode):
                engine.run([engine.prompt(examples[0])], mode)
    for example in tqdm(examples, desc="time to first token"):
        first, again = engine.prompt(example, preamble="Read this.\n"), engine.prompt(example)
        new_tokens = {}
        for each in (*compared, None):
            with engine.mode(each):
                engine.forget()
                seconds[name(each), "cold"].append(engine.run([first], each)[1])
                (output,), took = engine.run([again], each)
                seconds[name(each), "warm"].append(took)
                new_tokens[name(each)] = len(again.token_ids) - output.num_cached_tokens
        with engine.stock():
            for mode in compared:
                seconds[name(mode), "floor"].append(engine.floor(again, new_tokens[name(mode)]))
    return seconds


def _first_distribution(output: Any) -> Any:
    flat = output.outputs[0].logprobs
    first = slice(flat.start_indices[0], flat.end_indices[0])
    token_ids = np.array(flat.token_ids[first])
    result = np.full(token_ids.max() + 1, -np.inf, np.float32)
    result[token_ids] = flat.logprobs[first]
    return result
