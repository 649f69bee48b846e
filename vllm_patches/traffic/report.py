"""An estimate as text and as JSON, with what to do about it."""

import dataclasses
import shlex
import textwrap
from collections.abc import Iterator

from vllm_patches.records import escaped
from vllm_patches.spans.fallbacks import FallbackReason
from vllm_patches.traffic.estimate import AUTO_MIN_TOKENS, Estimate
from vllm_patches.traffic.simulation import DISCOVERED, MARKED, MODES, STOCK

# Below this, approximate answers are not worth it.
LEAST_GAIN = 1.1
_BAR = 40


def gain(computed: dict[str, int], mode: str) -> float:
    return computed[STOCK] / max(computed[mode], 1)


def best_mode(found: Estimate) -> str | None:
    """Markers win a near tie, since their answers do not depend on earlier traffic."""
    marked, discovered = (gain(found.computed_tokens, mode) for mode in (MARKED, DISCOVERED))
    if marked >= max(LEAST_GAIN, discovered / 1.05):
        return MARKED
    return DISCOVERED if discovered >= LEAST_GAIN else None


def command(found: Estimate, model: str) -> str | None:
    if not (mode := best_mode(found)):
        return None
    way = (
        "VLLM_V1_SPANS_DISCOVER=1 "
        if mode == DISCOVERED
        else f"VLLM_V1_SPANS_AUTO_MIN_TOKENS={AUTO_MIN_TOKENS} " * (not found.is_marked)
    )
    serve = f"vllm serve {shlex.quote(model)} --enable-prompt-tokens-details"
    return f"VLLM_PATCHES_SPAN_CACHE=1 {way}VLLM_V1_SPANS_ROLLOUT=0.05 {serve}"


def as_json(found: Estimate, model: str) -> dict[str, object]:
    copies = found.near_copies
    return {
        **{key: vars(found)[key] for key in ("requests", "prompt_tokens", "pool_tokens", "computed_tokens")},
        "dearer": {mode: dataclasses.asdict(one) for mode, one in found.dearer.items()},
        "ran_exactly": found.reasons,
        "near_copies": {"spans": copies.count, "examples": [one._asdict() for one in copies.examples]},
        "curve": [{"pool_tokens": size, "computed_tokens": one} for size, one in found.curve.items()],
        "curve_requests": found.curve_requests,
        "skipped": found.skipped.as_json(),
        "best": best_mode(found),
        "command": command(found, model),
    }


def as_text(found: Estimate, model: str) -> str:
    head = f"{found.requests:,} requests, {found.prompt_tokens:,} prompt tokens, "
    head += f"a KV cache of {found.pool_tokens:,} tokens"
    sections = [
        [head, *found.skipped],
        _totals(found),
        _curve(found),
        _obstacles(found),
        _advice(found, model),
    ]
    return "\n\n".join(filter(None, map("\n".join, sections)))


def _totals(found: Estimate) -> Iterator[str]:
    yield f"{'':12}{'Tokens computed':>16}{'Gain':>8}  Requests that get dearer"
    yield f"{STOCK:12}{found.computed_tokens[STOCK]:16,}"
    for mode, dearer in found.dearer.items():
        lines = ", ".join(str(line) for _, line in dearer.worst)
        detail = (
            f"{dearer.requests:,} (+{dearer.extra_tokens:,} tokens; worst lines: {lines})"
            if lines
            else "none"
        )
        yield f"{mode:12}{found.computed_tokens[mode]:16,}{gain(found.computed_tokens, mode):7.2f}x  {detail}"
    if not found.is_marked:
        yield f"The log marks nothing, so `marked` marks parts of {AUTO_MIN_TOKENS} tokens or more."
        yield "Only `discovered` can see documents that are joined into one string."


def _curve(found: Estimate) -> Iterator[str]:
    yield f"Gain by the KV cache's size in tokens, on the first {found.curve_requests:,} requests:"
    gains = {(size, mode): gain(one, mode) for size, one in found.curve.items() for mode in MODES[1:]}
    for (size, mode), one in gains.items():
        bar = "#" * round(_BAR * one / max(gains.values()))
        yield f"{f'{size:,}' if mode == MARKED else '':>12}  {mode:11}{one:6.2f}x {bar}"


def _obstacles(found: Estimate) -> Iterator[str]:
    items = []
    if (copies := found.near_copies).count:
        items.append(
            f"{copies.count:,} spans, of {copies.num_tokens:,} tokens in all, differ from an earlier one in "
            "a small part. Move what changes out of the document."
        )
        items += [
            f"Line {a} has {old!r} where line {b} has {new!r}." for (a, b), (old, new) in copies.examples
        ]
    for mode, reasons in found.reasons.items():
        for label, count in reasons.items():
            description = FallbackReason[label.upper()].description
            items.append(f"{mode}: {count:,} of the requests would run exactly, as `{label}`. {description}")
    yield from ["What defeats reuse:"] * bool(items)
    yield from (
        textwrap.fill(escaped(item), 110, initial_indent="- ", subsequent_indent="  ") for item in items
    )


def _advice(found: Estimate, model: str) -> Iterator[str]:
    if mode := best_mode(found):
        yield f"The span cache would compute {gain(found.computed_tokens, mode):.2f} times fewer tokens."
        yield f"To try it on 5% of conversations:\n\n  {command(found, model)}"
    else:
        yield "The span cache would not pay on this traffic. Leave it off."
