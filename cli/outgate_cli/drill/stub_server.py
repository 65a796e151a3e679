"""A loopback server that responds for every host, and the policy changes that make the sidecar trust it.

The sidecar uses it as its upstream proxy and resolves no host name. The server opens no outbound connection, so a drill
cannot reach the policy's real hosts.
"""

import asyncio
import re
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec.structs import replace

from outgate.model.approvals import Approvals
from outgate.model.credential_kinds.postgres import PostgresLogin
from outgate.model.credential_kinds.static import Bearer, Header
from outgate.model.credentials import Credential, Injection, VaultSource
from outgate.model.http import UpstreamCA
from outgate.model.spec import Spec
from outgate.policy.hosts import parse_address, parse_destination
from outgate.protocols.registry import PROTOCOLS, get_rule_specs
from outgate_sidecar.net.ca import CertificateAuthority

_PEM = serialization.Encoding.PEM


class StubResponse(NamedTuple):
    body: bytes = b"{}"
    media_type: str = "application/json"
    status: int = 200


class NullResolver(dict[str, str]):
    """A `resolve` mapping that fails every lookup, so that the sidecar never queries DNS."""

    def get(self, name: str, default: Any = None) -> Any:
        if parse_address(name) is None:
            raise socket.gaierror(socket.EAI_NONAME, "a drill resolves no name")
        return name


class StubServer:
    """Returns `response` for every request."""

    def __init__(self, directory: Path) -> None:
        self.response = StubResponse()
        self._ca = CertificateAuthority(directory / "stub-ca.pem")

    async def handle_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, EOFError):
            head = await reader.readuntil(b"\r\n\r\n")
            if head.startswith(b"CONNECT "):
                context = self._ca.get_server_context(parse_destination("tcp", head.split()[1].decode()).host)
                context.set_alpn_protocols(["http/1.1"])
                writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
                await writer.start_tls(context)
                head = await reader.readuntil(b"\r\n\r\n")
            if length := re.search(rb"(?im)^content-length: *(\d+)", head):
                await reader.readexactly(int(length[1]))
            body, media_type, status = self.response
            fields = f"Content-Type: {media_type}\r\nContent-Length: {len(body)}\r\nConnection: close"
            writer.write(f"HTTP/1.1 {status} Drill\r\n{fields}\r\n\r\n".encode() + body)
            await writer.drain()
        writer.close()

    def adapt_spec(self, spec: Spec) -> Spec:
        """Replace the upstream CAs, credentials and approval settings of `spec`. Its decisions are unchanged."""
        ca = UpstreamCA(pem=self._ca.certificate.public_bytes(_PEM).decode())
        rules: dict[str, Any] = {
            name: tuple(replace(rule, hold=None) for rule in get_rule_specs(spec, name)) for name in PROTOCOLS
        }
        rules["postgres"] = tuple(replace(rule, upstream_ca=None) for rule in rules["postgres"])
        rules["http"] = tuple(
            rule if rule.effect == "deny" else replace(rule, upstream_ca=ca) for rule in rules["http"]
        )
        return replace(
            spec,
            **rules,
            upstream_ca=ca,
            credentials=tuple(_create_stub_credential(credential, spec) for credential in spec.credentials),
            approvals=Approvals(hold="0s"),
        )


def _create_stub_credential(credential: Credential, spec: Spec) -> Credential:
    inject = Injection(bearer=Bearer()) if credential.settings.protocol == "http" else None
    if any(credential.name in rule.get_credential_names()[1:] for rule in spec.http):
        # A rule's credentials cannot share a header.
        inject = Injection(header=Header(f"x-drill-{spec.credentials.index(credential)}"))
    if credential.settings.protocol == "postgres":
        inject = Injection(postgres=PostgresLogin(username="drill"))
    return Credential(credential.name, VaultSource("kv", "drill", "value"), inject, approval=credential.approval)


def generate_stub_secrets(spec: Spec) -> bytes:
    key = Ed25519PrivateKey.generate().private_bytes(
        _PEM, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption()
    )
    return msgspec.json.encode(
        {
            credential.name: "stub-secret-for-the-drill" if credential.inject else key.decode()
            for credential in spec.credentials
        }
    )
