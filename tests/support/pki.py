"""A CA for the servers that tests start."""

import datetime
import ipaddress
import ssl
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from outgate.tls import create_client_context


class Pki:
    """Like many private CAs it omits key identifiers and key usage, unless it must pass `strict` verification."""

    def __init__(self, directory: Path, *, strict: bool = False) -> None:
        self._strict = strict
        directory.mkdir(parents=True, exist_ok=True)
        self.directory = directory
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = x509.Name.from_rfc4514_string("CN=test CA")
        usage = [x509.KeyUsage(False, False, False, False, False, True, True, False, False)] if strict else []
        self.pem = self._sign_certificate(self._name, self._key, x509.BasicConstraints(True, None), *usage).decode()
        self.file = directory / "ca.pem"
        self.file.write_text(self.pem)

    def issue_certificate(self, *hosts: str) -> Path:
        """Return the path of a PEM file with a certificate for `hosts`, and its key."""
        key = ec.generate_private_key(ec.SECP256R1())
        names = x509.SubjectAlternativeName([_make_general_name(host) for host in hosts])
        path = self.directory / f"{len(list(self.directory.iterdir()))}.pem"
        path.write_bytes(
            self._sign_certificate(x509.Name.from_rfc4514_string("CN=test"), key, names)
            + key.private_bytes(
                serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
            )
        )
        return path

    def create_server_context(self, *hosts: str) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.issue_certificate(*hosts))
        return context

    def create_client_context(self) -> ssl.SSLContext:
        return create_client_context(ca_pem=self.pem)

    def _sign_certificate(
        self, subject: x509.Name, key: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType
    ) -> bytes:
        now = datetime.datetime.now(datetime.UTC)
        day = datetime.timedelta(days=1)
        builder = x509.CertificateBuilder(
            self._name, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        if self._strict:
            extensions += (
                x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
                x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
            )
        for extension in extensions:
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints | x509.KeyUsage))
        return builder.sign(self._key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


def _make_general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
