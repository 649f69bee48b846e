"""The package's logger.

Its lines go to `vllm_patches` if the application has configured that logger, else wherever vLLM's go if
vLLM's logging is customised, else to the root logger's handlers, and else to stderr.
"""

import logging
import sys
from typing import Any


def escaped(text: str) -> str:
    """With what could forge a line or drive a terminal, such as a newline or ESC, spelt out."""
    if text.isprintable():
        return text
    return "".join(one if one.isprintable() else one.encode("unicode_escape").decode() for one in text)


class _DefaultHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            print(self.format(record), file=sys.stderr, flush=True)


class _Logger(logging.LoggerAdapter):
    """Chooses a logger for each line, since vLLM may configure logging before or after this is imported."""

    @property
    def level(self) -> int:
        return _own.level

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        if level >= _own.getEffectiveLevel():
            logger = logging.getLogger("vllm.patches") if _follows_vllm() else _own
            logger.log(level, msg, *map(_as_text, args), **{"stacklevel": 2, **kwargs})


def _as_text(argument: object) -> object:
    text = str(argument)
    return argument if text.isprintable() else escaped(text)


def _follows_vllm() -> bool:
    # By default `dictConfig` disables each logger that it does not name, but spares those below `vllm`.
    if _own.disabled:
        return True
    if _own.handlers != [_handler]:
        return False
    handlers = logging.getLogger("vllm").handlers
    return len(handlers) > 1 or not all(map(_is_vllms_default, handlers))


def _is_vllms_default(handler: logging.Handler) -> bool:
    is_text = type(handler.formatter).__module__.startswith("vllm.")
    return is_text and handler.name == "vllm" and type(handler) is logging.StreamHandler


_own = logging.getLogger("vllm_patches")
_handler = _DefaultHandler()
_handler.setFormatter(logging.Formatter("%(levelname)s [vllm-patches pid=%(process)d] %(message)s"))
_own.addHandler(_handler)
if _own.level == logging.NOTSET:
    _own.setLevel(logging.INFO)
logger = _Logger(_own)
