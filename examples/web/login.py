"""A stand-in for your identity provider: it signs tokens, and publishes its key as a file."""

import json
import time
from pathlib import Path

import jwt
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from jwt.algorithms import OKPAlgorithm

_KEY = Ed25519PrivateKey.generate()


def publish_key(folder: str) -> str:
    public = OKPAlgorithm.to_jwk(_KEY.public_key(), as_dict=True)
    (path := Path(folder, "jwks.json")).write_text(json.dumps({"keys": [public]}))
    return str(path)


def token_for(subject: str, scope: str) -> str:
    claims = {"iss": "https://login.example.com/", "aud": "sojourn", "exp": time.time() + 300}
    return jwt.encode(claims | {"sub": subject, "scope": scope}, _KEY, "EdDSA")
