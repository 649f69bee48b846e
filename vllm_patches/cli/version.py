"""`vllm-patches --version`."""

import argparse


def installed() -> str:
    # Imported here so that the other commands do not wait for it.
    from importlib import metadata

    try:
        return metadata.version("vllm-patches")
    except metadata.PackageNotFoundError:
        return "unknown (not installed)"


class Print(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *unused: object, **also_unused: object) -> None:
        print(f"vllm-patches {installed()}")
        parser.exit()
