"""Starts MCP children, four a round, under uvloop while gRPC's threads are kept busy."""

import asyncio
import sys

import grpc
import uvloop

from tests.tools.support import RAW_SERVER, SUCCEEDED, call, connected


async def echo(request, context):
    return request


async def main(rounds):
    server = grpc.aio.server()
    methods = {"Echo": grpc.unary_unary_rpc_method_handler(echo)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Test", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    answered, busy = 0, True

    async def chatter():
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
            while busy:
                await channel.unary_unary("/Test/Echo")(b"x" * 1000)

    async with asyncio.TaskGroup() as load:
        for _ in range(16):
            load.create_task(chatter())
        for _ in range(rounds):
            async with connected(**{name: {"command": RAW_SERVER} for name in "abcd"}) as box:
                for tool in box.tools.values():
                    answered += (await call(tool)).outcome == SUCCEEDED
        busy = False
    await server.stop(None)
    print(answered, "children answered")


uvloop.run(main(int(sys.argv[1])))
