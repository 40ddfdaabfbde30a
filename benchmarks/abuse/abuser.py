"""Runs one case against a server: `python -m benchmarks.abuse.abuser ADDRESS HTTP_PORT NAME`."""

import asyncio
import sys

import grpc

from benchmarks.abuse import cases  # noqa: F401
from benchmarks.abuse.caller import Caller
from benchmarks.abuse.case import CASES


async def main(address: str, http_port: str, name: str) -> None:
    abuser = Caller(address, "abuser")
    abuser.http_port = int(http_port)
    try:
        print(await CASES[name].abuse(abuser), flush=True)
    except grpc.aio.AioRpcError as error:
        print(f"stopped early, by `{error.code().name}`", flush=True)
        print(error.details(), file=sys.stderr)


asyncio.run(main(*sys.argv[1:]))
