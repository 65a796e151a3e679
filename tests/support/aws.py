"""Verifies Signature Version 4 as AWS documents it, with no code in common with any signer."""

import hashlib
import hmac
import re
from collections.abc import Mapping
from urllib.parse import quote, unquote_to_bytes

KEYS = {"access_key": "AKIATESTONLYTESTONLY", "secret_key": "test/only+secret", "session_token": "test/only+session=="}

_AUTHORIZATION = re.compile(
    r"AWS4-HMAC-SHA256 Credential=(\w+)/([^,]+), ?SignedHeaders=([^,]+), ?Signature=([0-9a-f]{64})"
)


def _percent_encode(text: str, safe: str = "") -> str:
    return quote(unquote_to_bytes(text), safe=safe)


def verify_signature(service: str, method: str, target: str, headers: Mapping[str, str], body: bytes) -> None:
    """`headers` has lower-case names. Raises `AssertionError`."""
    match = _AUTHORIZATION.fullmatch(headers["authorization"])
    assert match, headers["authorization"]
    key_id, scope, signed_headers, signature = match.groups()
    assert (key_id, headers["x-amz-security-token"]) == (KEYS["access_key"], KEYS["session_token"])
    assert scope == f"{headers['x-amz-date'][:8]}/eu-west-1/{service}/aws4_request"
    assert {"host", *(name for name in headers if name.startswith("x-amz-"))} <= set(signed_headers.split(";"))

    path, _, query = target.partition("?")
    payload = hashlib.sha256(body).hexdigest()
    if service == "s3" and "UNSIGNED-PAYLOAD" in headers["x-amz-content-sha256"]:
        payload = headers["x-amz-content-sha256"]
    pairs = (pair.replace("+", " ").partition("=") for pair in query.split("&") if pair)
    canonical_request = [
        method,
        _percent_encode(path, "/") if service == "s3" else quote(path),
        "&".join(map("=".join, sorted((_percent_encode(name), _percent_encode(value)) for name, _, value in pairs))),
        "".join(f"{name}:{' '.join(headers[name].split())}\n" for name in signed_headers.split(";")),
        signed_headers,
        payload,
    ]
    digest = hashlib.sha256("\n".join(canonical_request).encode()).hexdigest()
    key = f"AWS4{KEYS['secret_key']}".encode()
    for text in (*scope.split("/"), f"AWS4-HMAC-SHA256\n{headers['x-amz-date']}\n{scope}\n{digest}"):
        key = hmac.digest(key, text.encode(), "sha256")
    assert key.hex() == signature, canonical_request
