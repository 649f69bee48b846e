"""The values of the labels on the audit's metrics."""

from enum import Enum


class Decoding(Enum):
    GREEDY = "greedy"
    SAMPLED = "sampled"
    # A grammar ruled tokens out. vLLM does that before it takes log-probabilities.
    STRUCTURED = "structured"
    # Penalties or the like changed the model's scores before a token was chosen.
    ADJUSTED = "adjusted"


class Shape(Enum):
    """Where the user's words stand, and how many spans there are."""

    QUESTION_LAST = "question_last"
    QUESTION_FIRST = "question_first"
    ONE_SPAN = "one_span"


class Drop(Enum):
    QUEUE_FULL = "queue_full"
    BUSY = "busy"
    TOO_LONG = "too_long"
    ADAPTER = "adapter"
    RESET = "reset"
    NO_LOGPROBS = "no_logprobs"
    MULTIMODAL = "multimodal"
