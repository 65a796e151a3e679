import pytest
import yaml
from cryptography import x509

from outgate_sidecar.credentials.backend_factories import create_file_backend
from tests.support.credentials import (
    build_credential_spec,
    create_pod_backend,
    generate_unique_name,
    grant_vault_access,
)
from tests.support.pki import Pki
from tests.support.prerequisites import wait_until


def create_backend_with_pair(certificate, key):
    return create_file_backend(yaml.safe_dump({"api": {"certificate": certificate, "private_key": key}}).encode())


async def test_vault_issues_a_certificate_and_another_before_it_expires(vault, kubernetes, credential_env):
    mount = generate_unique_name()
    vault.mount(mount, "pki")
    vault.write(f"{mount}/root/generate/internal", common_name="root", key_type="ec")
    vault.write(f"{mount}/roles/agent", allow_any_name=True, key_type="ec")
    dynamic = {"parameters": {"common_name": "agent", "ttl": "4s"}}
    spec = build_credential_spec({"clientCertificate": {}}, mount=mount, path="issue/agent", key=None, dynamic=dynamic)
    grant_vault_access(vault, spec)
    client = credential_env.start_client(create_pod_backend(vault, kubernetes, spec), spec)
    first = await client.get_grant()
    chain = x509.load_pem_x509_certificates(first.certificate.reveal())
    assert [certificate.subject.rfc4514_string() for certificate in chain] == ["CN=agent", "CN=root"]

    async def is_replaced():
        return (await client.get_grant()).certificate.reveal() != first.certificate.reveal()

    await wait_until(is_replaced)


@pytest.mark.parametrize(("defect", "expected_message"), [("other key", "does not belong"), ("no key", "as PEM")])
async def test_invalid_certificate_key_pair_is_refused(credential_env, tmp_path, defect, expected_message):
    pki = Pki(tmp_path)
    key = pki.issue_certificate("other.test").read_text() if defect == "other key" else "not a key"
    backend = create_backend_with_pair(pki.issue_certificate("agent.test").read_text(), key)
    assert (
        expected_message
        in await credential_env.start_client(
            backend, build_credential_spec({"clientCertificate": {}}, key=None)
        ).get_refusal_detail()
    )
