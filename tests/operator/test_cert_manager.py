"""Certificates from cert-manager's Secrets. The tests write those Secrets, without running cert-manager."""

import asyncio
from base64 import b64encode
from datetime import timedelta

import pytest

from outgate_operator import certificate_rotation
from outgate_operator.certificates import create_ca, issue_certificate
from outgate_operator.config import InstallConfig, OperatorConfig
from tests.support.prerequisites import wait_until

INSTALL = InstallConfig(namespace="kube-public")
SECRETS = "/api/v1/namespaces/kube-public/secrets"


@pytest.fixture
async def rotator(operator, api, monkeypatch):
    hooks = operator.WEBHOOKS.format("mutating")
    monkeypatch.setattr(certificate_rotation, "_WEBHOOK_PATHS", [f"{hooks}/issued"])
    hook = {"name": "none.outgate.dev", "admissionReviewVersions": ["v1"], "sideEffects": "None"}
    hook["clientConfig"] = {"url": "https://127.0.0.1"}
    operator.call("POST", hooks, {"metadata": {"name": "issued"}, "webhooks": [hook]})
    for name in (certificate_rotation.OPERATOR_SECRET, certificate_rotation.REVIEW_SECRET):
        operator.call("POST", SECRETS, {"metadata": {"name": name}})
    rotator = certificate_rotation.CertificateRotator(
        api, OperatorConfig(INSTALL, cert_manager=True), 0.1, lambda: None
    )
    task = asyncio.create_task(rotator.run())
    yield rotator
    task.cancel()


async def test_issued_certificates_are_served_and_reloaded_on_change(operator, rotator):
    async def serves_certificate_from(ca):
        tls_options = operator.get_tls_options(ca.pem.decode()) | {
            "server_hostname": INSTALL.get_dns_names("operator")[0]
        }
        try:
            (await asyncio.open_connection(*server.sockets[0].getsockname(), **tls_options))[1].close()
        except OSError:
            return False
        return True

    async with await asyncio.start_server(lambda _, w: w.close(), "127.0.0.1", 0, ssl=rotator.tls_context) as server:
        for ca in (create_ca(), create_ca()):
            for name in ("operator", "review"):
                pair = issue_certificate(ca, INSTALL.get_dns_names(name), timedelta(days=1))
                files = {"tls.crt": pair.pem, "tls.key": pair.key_pem, "ca.crt": ca.pem}
                data = {key: b64encode(value).decode() for key, value in files.items()}
                operator.call("PATCH", f"{SECRETS}/outgate-{name}-tls", {"data": data})
            await wait_until(lambda ca=ca: serves_certificate_from(ca))
            assert ca.pem.decode() in rotator.ca_bundle
    assert len(operator.call("GET", SECRETS)["items"]) == 2
