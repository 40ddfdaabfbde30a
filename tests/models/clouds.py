"""Three clouds on loopback. Each issues expiring credentials, and checks them strictly."""

import hashlib
import hmac
import json
import re
import time
from datetime import UTC, datetime

import jwt
from aiohttp import web
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.models.support import sse

LIFETIME = 3600
VERTEX = "/v1/projects/shop/locations/us-east5/publishers/anthropic/models/"
CLAUDE = [
    {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": "Hi"}},
    {"type": "message_stop"},
]
MESSAGE = {
    "type": "message",
    "role": "assistant",
    "content": [{"type": "output_text", "text": "Hi"}],
}
GPT = [
    {"type": "response.output_text.delta", "output_index": 0, "delta": "Hi"},
    {"type": "response.output_item.done", "output_index": 0, "item": MESSAGE},
    {"type": "response.completed", "response": {"status": "completed"}},
]
SIGNED = re.compile(
    r"AWS4-HMAC-SHA256 Credential=AKID/(\d{8}/eu-west-1/bedrock-mantle/aws4_request), "
    r"SignedHeaders=(\S+), Signature=(\w+)"
)


class Cloud:
    def __init__(self):
        self.url = ""
        self.now = time.time()
        self.down = False
        self.issued, self.expiries, self.paths = [], {}, []
        self.refusals = 0
        self._account = rsa.generate_private_key(65537, 2048)
        self.app = web.Application()
        self.app.add_routes(
            [
                web.post("/google", self._google_token),
                web.get("/azure", self._azure_token),
                web.get("/aws", self._aws_keys),
                web.post(VERTEX + "{model}:streamRawPredict", self._vertex),
                web.post("/openai/v1/responses", self._azure),
                web.post("/anthropic/v1/messages", self._bedrock),
            ]
        )

    def environment(self, vendor, folder):
        """Gives the variables that lead to the vendor's API, and those that give an identity."""
        if vendor == "azure":
            return {"AZURE_OPENAI_ENDPOINT": self.url}, {
                "AZURE_TOKEN_CREDENTIALS": "ManagedIdentityCredential",
                "IDENTITY_ENDPOINT": f"{self.url}/azure",
                "IDENTITY_HEADER": "from-the-platform",
            }
        if vendor == "bedrock":
            address = {"ANTHROPIC_BEDROCK_MANTLE_BASE_URL": f"{self.url}/anthropic"}
            role = {"AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{self.url}/aws"}
            return address | {"AWS_REGION": "eu-west-1"}, role
        pem = self._account.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        account = {
            "type": "service_account",
            "project_id": "shop",
            "client_email": "server@shop.test",
            "private_key": pem.decode(),
            "token_uri": f"{self.url}/google",
        }
        (file := folder / "account.json").write_text(json.dumps(account))
        return {
            "ANTHROPIC_VERTEX_BASE_URL": f"{self.url}/v1",
            "ANTHROPIC_VERTEX_PROJECT_ID": "shop",
            "CLOUD_ML_REGION": "us-east5",
        }, {"GOOGLE_APPLICATION_CREDENTIALS": str(file)}

    def issue(self):
        if self.down:
            raise web.HTTPNotImplemented  # The libraries would sleep and retry after a 503.
        self.issued.append(token := f"issued-secret-{len(self.issued)}")
        self.expiries[token] = self.now + LIFETIME
        return token

    async def _google_token(self, request):
        form = await request.post()
        claims = jwt.decode(
            form["assertion"],
            self._account.public_key(),
            ["RS256"],
            audience="https://oauth2.googleapis.com/token",
            issuer="server@shop.test",
        )
        assert claims["scope"] == "https://www.googleapis.com/auth/cloud-platform"
        token = self.issue()
        # The library adds this to the real time, which a test's clock may be ahead of.
        lifetime = int(self.expiries[token] - time.time())
        return web.json_response({"access_token": token, "expires_in": lifetime})

    async def _azure_token(self, request):
        assert request.headers["x-identity-header"] == "from-the-platform"
        assert request.query["resource"] == "https://ai.azure.com"
        token = self.issue()
        return web.json_response({"access_token": token, "expires_on": int(self.expiries[token])})

    async def _aws_keys(self, request):
        token = self.issue()
        expiry = datetime.fromtimestamp(self.expiries[token], UTC).isoformat()
        keys = {"AccessKeyId": "AKID", "SecretAccessKey": f"{token}-key", "Token": token}
        return web.json_response(keys | {"Expiration": expiry})

    async def _vertex(self, request):
        body = await request.json()
        assert "model" not in body and body["anthropic_version"] == "vertex-2023-10-16"
        assert body["stream"] and body["messages"]
        return self._answer(request, bearer(request), 401, CLAUDE)

    async def _azure(self, request):
        assert (await request.json())["model"]
        return self._answer(request, bearer(request), 401, GPT)

    async def _bedrock(self, request):
        assert (await request.json())["model"] and request.headers["anthropic-version"]
        if not (signed := SIGNED.fullmatch(request.headers["authorization"])):
            return self._answer(request, bearer(request), 401, CLAUDE)
        token = request.headers["x-amz-security-token"]
        assert signed[3] == signature(request, await request.read(), f"{token}-key", signed)
        return self._answer(request, token, 403, CLAUDE)

    def _answer(self, request, token, refusal, events):
        assert "x-api-key" not in request.headers
        self.paths.append(request.raw_path)
        if self.expiries.get(token, 0) <= self.now:
            self.refusals += 1
            return web.json_response({"message": f"{token} has expired"}, status=refusal)
        return web.Response(body=b"".join(sse(*events)), content_type="text/event-stream")


def bearer(request):
    scheme, token = request.headers["authorization"].split()
    assert scheme == "Bearer"
    return token


def signature(request, body, secret, signed):
    """Works out Signature Version 4 from what arrived, without AWS's library."""
    scope, names = signed[1], signed[2]
    assert {"host", "x-amz-date", "x-amz-security-token"} <= set(names.split(";"))
    headers = "".join(f"{name}:{request.headers[name]}\n" for name in names.split(";"))
    parts = "POST", request.path, "", headers, names, hashlib.sha256(body).hexdigest()
    digest = hashlib.sha256("\n".join(parts).encode()).hexdigest()
    text = f"AWS4-HMAC-SHA256\n{request.headers['x-amz-date']}\n{scope}\n{digest}"
    key = f"AWS4{secret}".encode()
    for part in (*scope.split("/"), text):
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex()
