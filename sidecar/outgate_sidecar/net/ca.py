"""The pod's certificate authority, which issues a server certificate for each host that the agent connects to."""

import datetime
import ssl
import time
from functools import lru_cache
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from outgate.policy.hosts import parse_address
from outgate_sidecar.atomic_write import write_atomically
from outgate_sidecar.net.tls import load_certificate_chain

CA_VALIDITY_DAYS = 3650
LEAF_VALIDITY_DAYS = 30
MAX_CACHED_HOSTS = 256
"""Limit: Hosts with a cached certificate. Beyond it, the least recently used is evicted and later issued again."""

_PEM = serialization.Encoding.PEM


class CertificateAuthority:
    """The key is generated once and saved to `path`, so that running clients still trust it after a restart."""

    def __init__(self, path: Path) -> None:
        if not path.exists():
            write_atomically(path, _generate_ca_pem())
        key = serialization.load_pem_private_key(path.read_bytes(), None)
        assert isinstance(key, ec.EllipticCurvePrivateKey)
        self._key = key
        self.certificate = x509.load_pem_x509_certificate(path.read_bytes())
        self._leaf_key = ec.generate_private_key(ec.SECP256R1())
        self._get_cached_context = lru_cache(maxsize=MAX_CACHED_HOSTS)(self._create_server_context)

    def get_server_context(self, host: str) -> ssl.SSLContext:
        return self._get_cached_context(host, int(time.time() // 86400))

    def _create_server_context(self, host: str, day: int) -> ssl.SSLContext:
        """`day` is only part of the cache key, so that each certificate is reissued daily."""
        address = parse_address(host)
        leaf = _sign_certificate(
            # No common name: it is limited to 64 characters, and clients read the host from the SAN.
            x509.Name.from_rfc4514_string("O=Outgate"),
            self.certificate.subject,
            self._leaf_key,
            self._key,
            LEAF_VALIDITY_DAYS,
            x509.BasicConstraints(ca=False, path_length=None),
            _create_key_usage(signs_certificates=False),
            x509.ExtendedKeyUsage([x509.OID_SERVER_AUTH]),
            x509.SubjectAlternativeName([x509.DNSName(host) if address is None else x509.IPAddress(address)]),
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["h2", "http/1.1"])
        context.num_tickets = 1
        load_certificate_chain(context, leaf + _encode_private_key(self._leaf_key))
        return context


def _generate_ca_pem() -> bytes:
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string(f"CN=Outgate pod CA {x509.random_serial_number() % 16**8:08x}")
    constraints = x509.BasicConstraints(ca=True, path_length=0)
    return _sign_certificate(
        name, name, key, key, CA_VALIDITY_DAYS, constraints, _create_key_usage(signs_certificates=True)
    ) + _encode_private_key(key)


def _sign_certificate(
    subject: x509.Name,
    issuer: x509.Name,
    key: ec.EllipticCurvePrivateKey,
    signer: ec.EllipticCurvePrivateKey,
    validity_days: int,
    *extensions: x509.ExtensionType,
) -> bytes:
    now = datetime.datetime.now(datetime.UTC)
    validity = now - datetime.timedelta(days=1), now + datetime.timedelta(days=validity_days)
    builder = x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number(), *validity)
    for extension in (
        *extensions,
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
    ):
        builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints | x509.KeyUsage))
    return builder.sign(signer, hashes.SHA256()).public_bytes(_PEM)


def _create_key_usage(*, signs_certificates: bool) -> x509.KeyUsage:
    return x509.KeyUsage(True, False, False, False, False, signs_certificates, signs_certificates, False, False)


def _encode_private_key(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
