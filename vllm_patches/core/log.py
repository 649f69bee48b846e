"""The package's logger. It writes to stderr until the application configures logging itself."""

import logging
import sys


class _DefaultHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            print(self.format(record), file=sys.stderr, flush=True)


logger = logging.getLogger("vllm_patches")
_handler = _DefaultHandler()
_handler.setFormatter(logging.Formatter("%(levelname)s [vllm-patches pid=%(process)d] %(message)s"))
logger.addHandler(_handler)
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
