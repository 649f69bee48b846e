"""Lets stop strings match only the answer, and not the reasoning before it."""

from collections.abc import Callable
from typing import Any

from vllm_patches.core import front_end
from vllm_patches.core.patch import Patch, Target
from vllm_patches.core.registry import registry

Original = Callable[..., Any]
# On a detokenizer: the parser while it is in the reasoning, and then where the answer's text begins.
_PARSER, _ANSWER_START = "parser_of_reasoning", "answer_start"


def start(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    self.output_processor.reasoning_parser = self.vllm_config.structured_outputs_config.reasoning_parser


def add_request(original: Original, self: Any, request: Any, *args: Any, **kwargs: Any) -> None:
    original(self, request, *args, **kwargs)
    name, detokenizer = (
        getattr(self, "reasoning_parser", ""),
        self.request_states[request.request_id].detokenizer,
    )
    # A completion has neither of these, since its text is not parsed.
    is_parsed = request.reasoning_ended is False or request.reasoning_parser_kwargs is not None
    if not (name and getattr(detokenizer, "stop", None) and is_parsed) or request.reasoning_ended:
        return
    from vllm.reasoning import ReasoningParserManager

    parser_class = ReasoningParserManager.get_reasoning_parser(name)
    parser = parser_class(tokenizer=self.tokenizer, **request.reasoning_parser_kwargs or {})
    if parser.find_reasoning_end([]) is None:
        registry.warn_once(
            PATCH.name,
            f"the parser {name} cannot find where reasoning ends",
            "Stop strings match all output.",
        )
    elif request.reasoning_ended is False or not parser.is_reasoning_end(request.prompt_token_ids or []):
        setattr(detokenizer, _PARSER, parser)


def update(original: Original, self: Any, new_token_ids: list[int], stop_terminated: bool) -> str | None:
    own = vars(self)
    if _PARSER in own:
        # One step can bring several tokens, on both sides of the end.
        end = own[_PARSER].find_reasoning_end(new_token_ids)
        count, stop, self.stop = end.offset + (not end.implicit), self.stop, []
        try:
            original(self, new_token_ids[:count], stop_terminated and count >= len(new_token_ids))
        finally:
            self.stop = stop
        if end.offset == len(new_token_ids):
            return None
        del own[_PARSER]
        own[_ANSWER_START], new_token_ids = len(self.output_text), new_token_ids[count:]
    if _ANSWER_START not in own:
        return original(self, new_token_ids, stop_terminated)
    # No match may begin in the reasoning.
    reasoning, self.output_text = (
        self.output_text[: own[_ANSWER_START]],
        self.output_text[own[_ANSWER_START] :],
    )
    try:
        return original(self, new_token_ids, stop_terminated)
    finally:
        if len(self.output_text) >= max(map(len, self.stop)):
            del own[_ANSWER_START]
        self.output_text = reasoning + self.output_text


PATCH = Patch(
    name="stop_after_reasoning",
    purpose="Keep a stop string in the reasoning from ending the answer before it begins.",
    upstream="https://github.com/vllm-project/vllm/issues/38499",
    remove_when="vLLM matches stop strings only after the reasoning",
    versions=">=0.36",
    tested="0.36.0",
    check=front_end.must_be_python,
    default=False,
    targets=[
        Target("vllm.v1.engine.async_llm", "AsyncLLM.__init__", wrap=start),
        Target(
            "vllm.v1.engine.output_processor",
            "OutputProcessor.add_request",
            wrap=add_request,
            params=["request"],
        ),
        Target(
            "vllm.v1.engine.detokenizer",
            "BaseIncrementalDetokenizer.update",
            wrap=update,
            params=["new_token_ids", "stop_terminated"],
        ),
        Target("vllm.reasoning.abs_reasoning_parsers", "ReasoningParser.find_reasoning_end", on_objects=True),
    ],
)
