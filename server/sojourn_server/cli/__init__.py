"""The `sojourn` command."""

import importlib
import os
from typing import Any

import click

from sojourn_server import exits
from sojourn_server.cli import output

# Each command lives in the module of the same name, which is imported only when it is run.
COMMANDS = {
    "serve": "Run the server.",
    "reload": "Have a running server read its config again.",
    "worker": "Run Python functions as tools, in a process of their own.",
    "chat": "Talk to an agent.",
    "ui": "Open the inspector in a browser.",
    "run": "Send one message and print the reply.",
    "sessions": "List, read, retry, copy and delete sessions.",
    "reviews": "List and answer what waits for a person.",
    "loops": "Start and control recurring work.",
    "workflows": "Run and follow graphs of checked steps.",
    "replay": "Run recorded sessions against the present config, as a test.",
    "memories": "List and erase what agents remember.",
    "usage": "Total the model calls, their tokens and their cost.",
    "erase": "Erase everything of one owner or one label.",
    "check": "Check the config, and try what it names.",
    "store": "Back up, restore, verify and copy the store.",
}
EXIT_INTERRUPTED = 130


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = vars(importlib.import_module(f"{__name__}.{cmd_name}"))[cmd_name]
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.ClickException as error:
            error.message = output.printable(error.message)  # type: ignore[misc]
            raise
        except BrokenPipeError:
            raise  # Click handles this by exiting without a message.
        except OSError as error:
            cause = ": ".join(str(part) for part in (error.filename, error.strerror) if part)
            raise click.ClickException(output.printable(cause or str(error))) from None
        except KeyboardInterrupt:
            ctx.exit(EXIT_INTERRUPTED)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="sojourn")
def _sojourn() -> None:
    """LLM agents as durable sessions behind gRPC."""


def main() -> None:
    # These must be set before gRPC is imported. Its fork handlers are turned off because they can
    # deadlock when a subprocess starts.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    output.open_streams()
    try:
        _sojourn(prog_name="sojourn")
    except BaseException as end:
        status = end.code or 0 if isinstance(end, SystemExit) else 1
        exits.despite_threads(status if isinstance(status, int) else 1)
        raise
