"""A Kubernetes service named `vllm` sets VLLM_PORT to a URI. Its port is the service's, so it is not used."""

import os
import re
from collections.abc import Callable
from typing import Any

from vllm_patches.core.patch import Patch, Target, Undo
from vllm_patches.core.registry import registry

_NAME = "VLLM_PORT"


def ignore_a_uri(readers: dict[str, Callable[[], Any]]) -> Undo:
    """The table holds vLLM's own function, so wrapping that by its name would have no effect."""
    original = readers[_NAME]

    def read() -> Any:
        if not re.match(r"(tcp|udp|sctp)://", os.environ.get(_NAME, "")):
            return original()
        registry.warn_once(
            PATCH.name, f"{_NAME} is a service's address, as Kubernetes sets it", "It is ignored."
        )
        return None

    readers[_NAME] = read
    return lambda: readers.update({_NAME: original})


PATCH = Patch(
    name="service_links",
    purpose="Start although a Kubernetes service named vllm has set VLLM_PORT.",
    upstream="https://github.com/vllm-project/vllm/issues/34199",
    remove_when="vLLM ignores a URI in VLLM_PORT",
    versions=">=0.10",
    tested="0.36.0",
    optional=True,
    targets=[Target("vllm.envs", "environment_variables", edit=ignore_a_uri)],
)
