"""How an API server's calls reach the library, and what an engine answers that has none."""

from http import HTTPStatus

from vllm_patches.spans.fallbacks import FallbackReason

# An API server can call any method of an engine by its name. This one is set on the object.
ENGINE_METHOD = "span_library"
OPERATIONS = ("begin", "load", "end", "page", "unpin", "unlabel", "remove", "catch_up", "settled")


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = int(status)

    def as_answer(self) -> dict[str, object]:
        """vLLM would log an exception with its traceback, and send the API server only its text."""
        return {"refusal": [self.status, str(self)]}


def refusal_for(obstacle: FallbackReason) -> Refusal:
    message = f"The engine stores no spans ({obstacle.label}). {obstacle.description}"
    return Refusal(HTTPStatus.NOT_IMPLEMENTED, message)
