"""Other values for an object's attributes, for the length of a `with` block."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def replaced(holder: object, **values: object) -> Iterator[None]:
    before = {name: getattr(holder, name) for name in values}
    try:
        for name, value in values.items():
            setattr(holder, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(holder, name, value)
