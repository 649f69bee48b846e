"""The rollout: splices a share of conversations, and counts what each side costs beside stock vLLM."""

from vllm_patches.core.settings import Setting
from vllm_patches.spans.feature import Feature, Metric


def _share(text: str) -> float:
    try:
        if 0 <= float(text) <= 1:
            return float(text)
    except ValueError:
        pass
    raise ValueError("a share from 0 to 1, such as 0.05")


ROLLOUT = Setting("VLLM_V1_SPANS_ROLLOUT", _share, 1.0)
SIDES = SPLICED, HELD_BACK = "spliced", "held_back"

FEATURE = Feature(
    name="rollout",
    settings=[ROLLOUT],
    listener=f"{__name__}.listener:Rollout",
    metrics=[
        *(
            Metric(name, description, label="side", values=lambda: SIDES)
            for name, description in (
                ("side_requests", "Requests whose spans could be spliced."),
                ("side_prompt_tokens", "Tokens in their prompts."),
                ("side_computed_tokens", "Tokens that they computed before their first output."),
                ("side_stock_tokens", "Tokens that stock vLLM would have computed for them."),
                ("side_first_token_seconds", "Their time from arrival to the first token."),
            )
        ),
        Metric("forecast_tokens", "Tokens that the requests held back would have computed if spliced."),
    ],
)
