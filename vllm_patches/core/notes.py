"""How a patch tells the user, through its status, what it has done."""

from vllm_patches.core.registry import registry


def note(name: str, topic: str, text: str) -> None:
    """Show `text` in the status of the patch called `name`, in this process, for as long as it is applied.

    A later note on the same `topic` replaces it, and an empty text removes it.
    """
    for parameter, value in (("name", name), ("topic", topic), ("text", text)):
        if not isinstance(value, str):
            raise TypeError(f"note() takes a string as its {parameter}, not {type(value).__name__}")
    registered = [patch.name for patch in registry.patches]
    if name not in registered:
        raise ValueError(f"note(): no patch is registered as {name!r}; there are {', '.join(registered)}")
    registry.note(name, topic, text)
