"""Where the package's lines go under each way of configuring vLLM's logging, and what they may hold."""

import contextlib
import io
import json
import logging
import os

import pytest

from tests.patches.isolation import only_on, patched
from vllm_patches.core.log import logger
from vllm_patches.spans.engine.stats import SpanCacheStats
from vllm_patches.spans.fallbacks import FallbackReason


def json_config(file, logger_name="vllm", **options):
    formatter = {"class": "pythonjsonlogger.jsonlogger.JsonFormatter", "format": "%(funcName)s %(message)s"}
    config = {
        "version": 1,
        "formatters": {"json": formatter},
        "handlers": {
            "out": {"class": "logging.StreamHandler", "formatter": "json", "stream": "ext://sys.stdout"}
        },
        "loggers": {logger_name: {"handlers": ["out"], "level": "INFO", "propagate": False}},
    }
    file.write_text(json.dumps(config | options))
    return str(file)


def say_hello(file=None, formatter=None):
    """Returns what reaches stdout, where vLLM logs, and stderr."""
    import vllm.logger

    # The scenario's own handler would count as the application's.
    logging.getLogger("vllm_patches").handlers.pop()
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        if formatter:
            from vllm.config.logging import LoggingConfig

            vllm.logger.configure_logging(LoggingConfig(formatter=formatter, pylogging_config_file=file))
        elif file:
            # As in a process that starts with the variable, where vLLM's defaults are never set up.
            logging.getLogger("vllm").handlers, logging.getLogger("vllm").propagate = [], True
            os.environ["VLLM_LOGGING_CONFIG_PATH"] = vllm.logger.VLLM_LOGGING_CONFIG_PATH = file
            vllm.logger._configure_vllm_root_logger()
        logger.info("hello %s", "there")
    return out.getvalue(), err.getvalue()


@pytest.mark.parametrize("options", [{}, {"disable_existing_loggers": False}], ids=["disabling", "keeping"])
@pytest.mark.parametrize(
    "formatter", [pytest.param(None, id="variable"), pytest.param("text", id="flag", marks=only_on(">=0.36"))]
)
def test_our_lines_follow_a_json_configuration_of_vllms_logger(tmp_path, options, formatter):
    out, err = patched(say_hello, json_config(tmp_path / "log.json", **options), formatter).value
    assert "hello" not in err
    assert json.loads(out).items() >= {("funcName", "say_hello"), ("message", "hello there")}


@pytest.mark.parametrize("name", ["", "vllm_patches"], ids=["root", "ours"])
def test_they_follow_one_that_names_only_the_root_logger_or_ours(tmp_path, name):
    out, _ = patched(say_hello, json_config(tmp_path / "log.json", name)).value
    assert json.loads(out)["message"] == "hello there"


@only_on(">=0.36")
def test_they_follow_vllms_json_formatter():
    out, err = patched(say_hello, None, "json").value
    assert (json.loads(out)["message"], err) == ("hello there", "")


def test_by_default_they_go_to_stderr():
    out, err = patched(say_hello).value
    assert out == ""
    assert err.startswith("INFO [vllm-patches pid=") and err.endswith("] hello there\n")


def test_control_characters_in_a_request_id_or_an_error_are_escaped(caplog):
    SpanCacheStats().record_fallback(
        "é\nERROR x\x1b[2J", next(iter(FallbackReason)), ValueError("a\r\u2028b")
    )
    [line] = caplog.messages
    assert line.isprintable()
    assert r"request é\nERROR x\x1b[2J runs exactly" in line
    assert r"a\r\u2028b" in line
