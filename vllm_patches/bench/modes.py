"""The ways to run a prompt: on stock vLLM (None), with a gap length (a number), or under a policy."""

import json
from dataclasses import dataclass

from vllm_patches.bench.data import BenchError
from vllm_patches.spans.planning import policies
from vllm_patches.spans.planning.policies import GapPolicy


@dataclass(frozen=True)
class Policy:
    """Without an `instance`, it is the policy that the engine started with."""

    name: str
    instance: GapPolicy | None = None


DEFAULT = Policy("default")
Mode = Policy | int | None


def policy(text: str) -> Policy:
    """From NAME or NAME=JSON. The name is "default", a built-in policy's, or module:Class."""
    if text == DEFAULT.name:
        return DEFAULT
    policy_name, has_config, config_text = text.partition("=")
    if policy_name == DEFAULT.name:
        raise BenchError(f"policy {text}: to give settings, name the policy itself")
    try:
        config = json.loads(config_text) if has_config else {}
    except ValueError:
        config = None
    if not isinstance(config, dict):
        raise BenchError(f"""policy {text}: expected a JSON object, as in 'span_aware={{"gap_length": 8}}'""")
    try:
        return Policy(text, policies.create(policy_name, policies.find(policy_name), config))
    except (TypeError, ValueError) as error:
        raise BenchError(str(error)) from error


def name(mode: Mode) -> str:
    if isinstance(mode, Policy):
        return mode.name
    return "stock" if mode is None else f"gap {mode}"
