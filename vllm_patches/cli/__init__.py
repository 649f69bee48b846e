"""The `vllm-patches` command."""

from vllm_patches.cli.main import main
from vllm_patches.cli.run import HOOK_PATH

__all__ = ["HOOK_PATH", "main"]
