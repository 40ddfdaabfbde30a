"""`sojourn serve`."""

import logging

import click

from sojourn_server import server
from sojourn_server.cli.logs import log_to_stderr
from sojourn_server.cli.options import config_options, model_option
from sojourn_server.errors import StartupError
from sojourn_server.telemetry.logs import JsonFormat, TextFormat


@click.command()
@config_options
@click.option("--listen", metavar="HOST:PORT", help="The address. Port 0 takes a free one.")
@click.option("--http", metavar="HOST:PORT", help="The address for browsers and curl.")
@click.option(
    "--watch", is_flag=True, help="Reload when the config, or a file that it reads, is saved."
)
@model_option
def serve(config: str | None, watch: bool, **overrides: str | None) -> None:
    """Run the server until SIGTERM or Ctrl-C. SIGHUP reloads the config.

    Flags beat SOJOURN_* variables, which beat the config.
    """
    log_to_stderr(logging.INFO)
    try:
        loaded = server.Server(config, **overrides)
        as_json = loaded.config.telemetry.log == "json"
        for handler in logging.getLogger().handlers:
            handler.setFormatter(JsonFormat() if as_json else TextFormat())
        logging.captureWarnings(True)
        server.serve(loaded, watch=watch)
    except StartupError as error:
        raise click.ClickException(str(error)) from None
