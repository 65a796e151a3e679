"""Creation of the installation's CA, and of the server certificates for the operator and review."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

# A sidecar's settings receive the CA at admission, and its pod may run for years.
CA_LIFETIME = timedelta(days=20 * 365)
_CLOCK_SKEW = timedelta(minutes=10)


@dataclass(frozen=True)
class CertificateKeyPair:
    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey

    @classmethod
    def load(cls, certificate: bytes, key: bytes) -> CertificateKeyPair:
        """Parse a PEM `certificate` and `key`. Raise `ValueError` if either is invalid."""
        private_key = serialization.load_pem_private_key(key, None)
        if not isinstance(private_key, ec.EllipticCurvePrivateKey):
            raise ValueError("the key is not an elliptic curve key")
        return cls(x509.load_pem_x509_certificate(certificate), private_key)

    @property
    def pem(self) -> bytes:
        return self.certificate.public_bytes(serialization.Encoding.PEM)

    @property
    def key_pem(self) -> bytes:
        key_format = serialization.PrivateFormat.PKCS8
        return self.key.private_bytes(serialization.Encoding.PEM, key_format, serialization.NoEncryption())

    @property
    def time_since_not_before(self) -> timedelta:
        return datetime.now(UTC) - self.certificate.not_valid_before_utc

    @property
    def age(self) -> timedelta:
        """The time since issuance, for a certificate that this module backdated by `_CLOCK_SKEW`."""
        return self.time_since_not_before - _CLOCK_SKEW

    def is_current(self, ca: CertificateKeyPair, names: list[str]) -> bool:
        """Return whether `ca` issued this certificate for `names`, and less than a third of its lifetime has passed.

        Renewing that early leaves two thirds of the lifetime in which to detect a failing renewal.
        """
        alternative_names = self.certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        remaining = self.certificate.not_valid_after_utc - datetime.now(UTC)
        matches = (
            self.certificate.issuer == ca.certificate.subject
            and alternative_names.get_values_for_type(x509.DNSName) == names
        )
        return matches and remaining > 2 * self.age


def create_ca() -> CertificateKeyPair:
    usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    # A unique subject distinguishes this CA's certificates from those of the previous CA.
    name = f"Outgate CA {x509.random_serial_number() % 2**48:012x}"
    return _sign_certificate(name, None, CA_LIFETIME, x509.BasicConstraints(True, 0), usage)


def issue_certificate(ca: CertificateKeyPair, names: list[str], lifetime: timedelta) -> CertificateKeyPair:
    return _sign_certificate(
        names[0].partition(".")[0],
        ca,
        lifetime,
        x509.BasicConstraints(False, None),
        x509.SubjectAlternativeName(map(x509.DNSName, names)),
        x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
    )


def _sign_certificate(
    name: str, ca: CertificateKeyPair | None, lifetime: timedelta, *extensions: x509.ExtensionType
) -> CertificateKeyPair:
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    issuer, signer = (ca.certificate.subject, ca.key) if ca else (subject, key)
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(
        issuer, subject, key.public_key(), x509.random_serial_number(), now - _CLOCK_SKEW, now + lifetime
    )
    identifiers = (
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
    )
    for extension in (*extensions, *identifiers):
        builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints | x509.KeyUsage))
    return CertificateKeyPair(builder.sign(signer, hashes.SHA256()), key)
