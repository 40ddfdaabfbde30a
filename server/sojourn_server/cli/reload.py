"""`sojourn reload`."""

import contextlib
import sys

import click

import sojourn
from sojourn import v1 as pb
from sojourn_server.cli import options
from sojourn_server.cli.output import say, say_json
from sojourn_server.cli.target import Target, targeted


@click.command()
@click.option("--this-node-only", is_flag=True, help="Leave a cluster's other nodes as they are.")
@options.json_option
@targeted
async def reload(target: Target, this_node_only: bool, as_json: bool) -> None:
    """Have a running server read its config again.

    A config with a fault is refused whole, and the exit status is then 1.
    """
    async with contextlib.AsyncExitStack() as stack:
        client = await _connect(target, stack)
        try:
            answer = await client.reload_config(this_node_only=this_node_only)
        except sojourn.ConfigRefusedError as refusal:
            answer = refusal.response
    if as_json:
        say_json(answer)
    else:
        say("\n".join(line for node in answer.nodes for line in _lines(node)))
    if any(node.faults for node in answer.nodes):
        sys.exit(1)


async def _connect(target: Target, stack: contextlib.AsyncExitStack) -> sojourn.AsyncClient:
    if target.server:
        return await stack.enter_async_context(target.connect("read"))
    # This is imported late because it loads the config's package.
    from sojourn_server.config import faults

    # The config is read here only to find the store's server, which names the faults itself.
    with faults.collecting() as found, contextlib.suppress(faults.Unusable):
        client = await stack.enter_async_context(target.connect("read"))
        if not target.private:
            return client
    problem = "\n".join(found) or "no server is running on this store: name one with --server"
    raise click.ClickException(problem)


def _lines(node: pb.NodeReload) -> list[str]:
    if not node.faults:
        heading = f"runs generation {node.generation}" + (
            "" if node.changed else ", with no change"
        )
    elif node.generation:
        heading = f"refuses its config, and keeps generation {node.generation}"
    else:
        heading = "failed"
    kinds = {
        "fault": node.faults,
        "changed": node.changed,
        "needs a restart": node.needs_restart,
        "warning": node.warnings,
    }
    details = [f"  {kind}: {line}" for kind, lines in kinds.items() for line in lines]
    return [f"{node.address} {heading}.", *details]
