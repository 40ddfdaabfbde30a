"""An identity provider on loopback, and ways to read refusals."""

import http.server
import json
import threading
import time

import jwt
from cryptography.hazmat.primitives.asymmetric import ec

from sojourn import v1 as pb
from sojourn_server.transports.details import DETAILS, fault_of
from tests.harness import refusal

ALL = ["chat", "review", "configure", "admin"]
BARE_SCOPES = {"scopes": {scope: [scope] for scope in ALL}, "default_scopes": ["chat"]}
TWO_TENANTS = {name: {"tenant": name, "scopes": ALL} for name in ("acme", "rival")}


def secret_of(token_name):
    return f"secret-of-{token_name}"


def with_variables(tokens, monkeypatch):
    """The sections of these tokens, each with a variable that holds its secret."""
    for name in tokens or ():
        monkeypatch.setenv(f"TOKEN_{name}", secret_of(name))
        tokens = tokens | {name: {"token_env": f"TOKEN_{name}", **tokens[name]}}
    return tokens


def workflow(agent):
    return {"steps": {"only": {"participant": agent, "task": "Do it."}}, "output": "only"}


async def fault(call):
    """The code, reason, message and retry delay of a call that must be refused."""
    return fault_of(dict(tuple((await refusal(call)).trailing_metadata()))[DETAILS])


async def why(call):
    return (await fault(call)).reason


class Issuer:
    def __init__(self):
        self.keys, self.fetches, self.status = {}, 0, 200
        self.add_key("first")
        issuer = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                issuer.fetches += 1
                self.send_response(issuer.status)
                self.end_headers()
                self.wfile.write(issuer.key_set().encode())

            def log_message(self, *_):
                pass

        self._server = http.server.HTTPServer(("127.0.0.1", 0), Handler)

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def add_key(self, name, key=None, algorithm="ES256"):
        self.keys[name] = key or ec.generate_private_key(ec.SECP256R1()), algorithm

    def key_set(self):
        keys = [
            jwt.get_algorithm_by_name(algorithm).to_jwk(key.public_key(), as_dict=True)
            | {"kid": name, "alg": algorithm}
            for name, (key, algorithm) in self.keys.items()
        ]
        return json.dumps({"keys": keys})

    def config(self, **settings):
        url = f"http://127.0.0.1:{self._server.server_port}/keys"
        return {"issuer": "the-issuer", "audience": "sojourn", "jwks": url} | BARE_SCOPES | settings

    def plain_config(self, **settings):
        """With no mapping of scopes but the one given."""
        return self.config(**{"scopes": {}, "default_scopes": []} | settings)

    def token(self, key="first", *, without=(), kid=None, **claims):
        usual = {"iss": "the-issuer", "aud": "sojourn", "exp": time.time() + 600, "tenant": "acme"}
        claims = {name: value for name, value in (usual | claims).items() if name not in without}
        headers = {} if "kid" in without else {"kid": kid or key}
        return jwt.encode(claims, *self.keys[key], headers=headers)


async def export_and_import(client, session_id, new_id):
    data = b"".join([part.data async for part in client.ExportSession(session_id=session_id)])
    await client.stub.ImportSession(
        iter([pb.ImportSessionRequest(session_id=new_id, data=data)]), metadata=client.metadata
    )
