"""Writes the files that make the agent's clients trust the sidecar's CA and SSH host key. They contain no secret."""

import base64
import json
import ssl
import warnings
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ed25519
from cryptography.hazmat.primitives.serialization import Encoding, pkcs12

from outgate import trust_config
from outgate_sidecar.atomic_write import write_atomically

# apt downloads as another user unless told not to, and the agent's containers cannot change user.
_APT_CONFIG_TEMPLATE = 'Acquire::https::CAInfo "{bundle}";\nAPT::Sandbox::User "root";\n'


def write_trust_files(directory: Path, ca: x509.Certificate, host_key_file: Path, install_ca: str | None) -> None:
    """Generate the SSH host key if it is missing. An unchanged file is not replaced, because it may be bind-mounted."""
    if not host_key_file.exists():
        key = ed25519.Ed25519PrivateKey.generate()
        private_pem = key.private_bytes(Encoding.PEM, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption())
        write_atomically(host_key_file, private_pem)
    host_key = serialization.load_ssh_private_key(host_key_file.read_bytes(), None).public_key()

    system_ca_file = ssl.get_default_verify_paths().cafile
    private_cas = [ca, *(x509.load_pem_x509_certificates(install_ca.encode()) if install_ca else ())]
    chromium_policy = {
        "CACertificates": [base64.b64encode(item.public_bytes(Encoding.DER)).decode() for item in private_cas]
    }
    bundle = b"".join(item.public_bytes(Encoding.PEM) for item in private_cas) + (
        Path(system_ca_file).read_bytes() if system_ca_file else b""
    )
    with warnings.catch_warnings(action="ignore"):  # Some public roots have serial numbers that RFC 5280 forbids.
        certificates = [
            pkcs12.PKCS12Certificate(certificate, b"ca-%d" % index)
            for index, certificate in enumerate(x509.load_pem_x509_certificates(bundle))
        ]
    directory.mkdir(exist_ok=True)
    for name, content in {
        trust_config.CA_BUNDLE_FILE: bundle,
        trust_config.CHROMIUM_POLICY_FILE: json.dumps(chromium_policy).encode(),
        trust_config.JAVA_TRUSTSTORE_FILE: pkcs12.serialize_java_truststore(certificates, serialization.NoEncryption()),
        trust_config.APT_CONFIG_FILE: _APT_CONFIG_TEMPLATE.format(
            bundle=directory / trust_config.CA_BUNDLE_FILE
        ).encode(),
        trust_config.WGET_CONFIG_FILE: f"ca_certificate = {directory / trust_config.CA_BUNDLE_FILE}\n".encode(),
        trust_config.KNOWN_HOSTS_FILE: b"* %b\n"
        % host_key.public_bytes(Encoding.OpenSSH, serialization.PublicFormat.OpenSSH),
    }.items():
        if not (directory / name).is_file() or (directory / name).read_bytes() != content:
            write_atomically(directory / name, content, 0o644)
