"""A receiver on loopback that answers as a test tells it to, and checks every signature."""

import base64
import contextlib
import hmac
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from tests.harness import until
from tests.operations.support import query

SECRET = "whsec_" + base64.b64encode(b"the first key of these tests").decode()
NEXT_SECRET = "whsec_" + base64.b64encode(b"the second key of these tests").decode()
URL_TOKEN = "token-in-the-url"


def is_signed(request, secret=SECRET):
    headers, key = request.headers, base64.b64decode(secret.removeprefix("whsec_"))
    signed = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.".encode() + request.raw
    wanted = base64.b64encode(hmac.digest(key, signed, "sha256")).decode()
    return f"v1,{wanted}" in headers["webhook-signature"].split(" ")


class Receiver(contextlib.ExitStack):
    """`answer` is a status, bytes to write, None to hang, or a function that gives one of these."""

    def __init__(self, answer=204):
        super().__init__()
        self.answer, self.requests, receiver = answer, [], self
        closing = threading.Event()

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                raw = self.rfile.read(int(self.headers["content-length"]))
                request = SimpleNamespace(raw=raw, headers=self.headers, **json.loads(raw))
                request.id, request.path = self.headers["webhook-id"], self.path
                answer = receiver.answer
                answer = answer(request) if callable(answer) else answer
                receiver.requests.append(request)
                if isinstance(answer, int):
                    answer = f"HTTP/1.0 {answer} So\r\nContent-Length: 0\r\n\r\n".encode()
                with contextlib.suppress(OSError):
                    closing.wait() if answer is None else self.wfile.write(answer)

        class Server(ThreadingHTTPServer):
            request_queue_size = 128

        server = self.enter_context(Server(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self.callback(server.shutdown)
        self.callback(closing.set)
        self.url = f"http://127.0.0.1:{server.server_port}/hook?key={URL_TOKEN}"

    def section(self, **keys):
        return {"url": self.url, "secret_env": "WEBHOOK_SECRET", **keys}

    def toml(self, name="hook"):
        return f'[webhooks.{name}]\nurl = "{self.url}"\nsecret_env = "WEBHOOK_SECRET"\n'

    async def got(self, count):
        await until(lambda: len(self.requests) >= count)
        return self.requests

    @property
    def told(self):
        return sorted((each.type, each.data["session_id"]) for each in self.requests)


def owed(store):
    return query(store, "SELECT webhook, tries FROM notifications")


async def all_sent(store):
    """Once a commit is acked and this has returned, nothing more can come of that commit."""
    await until(lambda: not owed(store))
