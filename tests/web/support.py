"""A Connect client on nothing but the protocol, and raw connections."""

import asyncio
import contextlib
import json
import struct

import aiohttp
import trustme
from google.protobuf import json_format

from sojourn import v1 as pb
from tests.harness import PATIENCE

AUTHORITY = trustme.CA()
SERVICE = "/sojourn.v1.SessionService"
FREE_PORT = "127.0.0.1:0"
JSON = {"Content-Type": "application/json"}


class Refused(Exception):
    def __init__(self, error):
        super().__init__(error)
        self.code, self.message = error["code"], error["message"]
        self.reason = error["details"][0]["debug"]["reason"]


def enveloped(data, flags=0):
    return struct.pack(">BI", flags, len(data)) + data


class Web:
    """`await web.call("GetSession", session_id="a")` makes the request from its keywords."""

    def __init__(self, address, token=None, *, codec="json", ssl=None):
        self.address, self._codec = address, codec
        self.http = aiohttp.ClientSession(
            f"{'https' if ssl else 'http'}://{address}",
            headers={"Authorization": f"Bearer {token}"} if token else {},
            connector=aiohttp.TCPConnector(ssl=ssl or True),
            timeout=aiohttp.ClientTimeout(sock_read=PATIENCE),
        )

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.http.close()

    async def post(self, rpc, data=b"{}", headers=None):
        """Gives the response, with its body read."""
        response = await self.http.post(
            f"{SERVICE}/{rpc}", data=data, headers=JSON | (headers or {})
        )
        await response.read()
        return response

    async def call(self, rpc, **fields):
        headers = {"Content-Type": f"application/{self._codec}"}
        response = await self.post(rpc, self._encoded(rpc, fields), headers)
        if response.status != 200:
            raise Refused(await response.json())
        return self._decoded(rpc, await response.read())

    @contextlib.asynccontextmanager
    async def stream(self, rpc, **fields):
        async def responses():
            while True:
                flags, size = struct.unpack(">BI", await response.content.readexactly(5))
                data = await response.content.readexactly(size)
                if not flags:
                    yield self._decoded(rpc, data)
                elif error := json.loads(data).get("error"):
                    raise Refused(error)
                else:
                    return

        headers = {"Content-Type": f"application/connect+{self._codec}"}
        data = enveloped(self._encoded(rpc, fields))
        async with self.http.post(f"{SERVICE}/{rpc}", data=data, headers=headers) as response:
            assert response.status == 200
            assert response.headers["Content-Type"] == headers["Content-Type"]
            async with contextlib.aclosing(responses()) as stream:
                yield stream

    async def run(self, text, session_id="s"):
        return await self.call("RunTurn", session_id=session_id, agent={}, input={"text": text})

    def _encoded(self, rpc, fields):
        request = getattr(pb, f"{rpc}Request")(**fields)
        if self._codec == "proto":
            return request.SerializeToString()
        return json_format.MessageToJson(request).encode()

    def _decoded(self, rpc, data):
        kind = getattr(pb, f"{rpc}Response")
        return kind.FromString(data) if self._codec == "proto" else json_format.Parse(data, kind())


async def refusal(call):
    try:
        result = await call
    except Refused as error:
        return error
    raise AssertionError(f"it was not refused: {result}")


async def updates_until(stream, kind):
    """The updates up to the first event of this kind."""
    seen = []
    while not any(update.event.HasField(kind) for update in seen):
        seen += (await anext(stream)).updates
    return seen


@contextlib.asynccontextmanager
async def raw(address, sent):
    """A connection on which these bytes have been written."""
    reader, writer = await asyncio.open_connection(*address.split(":"))
    try:
        writer.write(sent)
        yield reader, writer
    finally:
        writer.transport.abort()


def head(rpc, *lines):
    start = f"POST {SERVICE}/{rpc} HTTP/1.1", "Host: localhost", "Content-Type: application/json"
    return "\r\n".join([*start, *lines, "", ""]).encode()


async def status_of(reader):
    answer = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), PATIENCE)
    return int(answer.split()[1])


def write_pems(folder, authority):
    issued = authority.issue_cert("127.0.0.1")
    pems = {
        "certificate": issued.cert_chain_pems[0],
        "key": issued.private_key_pem,
        "client_ca": authority.cert_pem,
    }
    for name, pem in pems.items():
        pem.write_to_path(folder / name)
    return {name: str(folder / name) for name in pems}


def http_address(server):
    """Of a ServerProcess that has just started."""
    return server.process.stdout.readline().rpartition("/")[2].strip()
