"""The `sojourn` command."""

import os

import click


@click.group()
def main() -> None:
    """LLM agents as durable sessions behind gRPC."""
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")


@main.command()
@click.option("--config")
@click.option("--listen")
@click.option("--store")
@click.option("--model")
def serve(config: str | None, **overrides: str | None) -> None:
    """Run the server."""
    from sojourn_server import server
    from sojourn_server.config import load
    from sojourn_server.errors import StartupError

    try:
        server.serve(load(config, **overrides))
    except StartupError as error:
        raise click.ClickException(str(error)) from None
