"""`sojourn check`."""

import asyncio
import contextlib
import logging
import sys

import click

from sojourn_server import loading
from sojourn_server.cli import output, trials
from sojourn_server.cli.logs import log_to_stderr
from sojourn_server.cli.options import config_options, model_option
from sojourn_server.config import Config
from sojourn_server.config.origin import Origin
from sojourn_server.errors import ConfigRefused


@click.command()
@config_options
@model_option
def check(config: str | None, **overrides: str | None) -> None:
    """Check the config, and try all that it names.

    Each model is asked for a few tokens. It is safe beside a running server. The exit status is
    1 if anything fails.
    """
    log_to_stderr(logging.WARNING)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            loaded = loading.first_config(Origin(config, overrides))
    except ConfigRefused as refusal:
        for fault in refusal.faults:
            _say(trials.Result("config", False, fault))
        sys.exit(1)
    _say(trials.Result("config", True, f"agents: {', '.join(loaded.agents)}"))
    with contextlib.redirect_stdout(sys.stderr):  # what users' modules print is not a result
        sys.exit(0 if asyncio.run(_passes(loaded)) else 1)


async def _passes(config: Config) -> bool:
    passed = True
    async with contextlib.aclosing(trials.check(config)) as results:
        async for result in results:
            _say(result)
            passed &= result.passed
    return passed


def _say(result: trials.Result) -> None:
    verdict = "ok" if result.passed else "FAILED"
    output.say(output.exact(f"{verdict:<8}{result.subject}: {result.detail}"))
