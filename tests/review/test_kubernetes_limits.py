"""Expiry of cached API server responses. Review runs in this process, so that its clock can be patched."""

import base64
import time
from contextlib import aclosing
from types import SimpleNamespace

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from outgate_review import kubernetes_auth
from outgate_review.auth import LOGIN_SIGNER, TICKET_TTL_SECONDS, get_login_request_name
from outgate_review.config import KubernetesConfig
from tests.support.prerequisites import wait_until
from tests.support.review_kubernetes import RbacApiServer


@pytest.fixture(scope="module")
def cluster():
    return RbacApiServer()


@pytest.fixture
async def review(install, cluster, tmp_path):
    (tmp_path / "token").write_text(cluster.token)
    settings = KubernetesConfig(url=cluster.address, ca_file=str(cluster.pki.file), token_file=str(tmp_path / "token"))
    async with aclosing(kubernetes_auth.KubernetesAuthProvider(settings)) as install.auth:
        yield await install.start_replica()


async def test_revoked_write_permission_applies_immediately_and_read_permission_after_cache_ttl(
    review, cluster, monkeypatch
):
    rule = {"apiGroups": ["outgate.dev"], "resources": ["locks", "approvals"], "verbs": ["get", "lock"]}
    cluster.create("clusterroles", "", "locker", rules=[rule])
    cluster.bind_role("alice", "locker")

    async def is_permitted(method, path, body=None):
        status, result = await review.call_api(method, path, body)
        return status == 200 and result != []

    def can_lock():
        return is_permitted("POST", "/v1/lock", {"namespace": "agents"})

    async def cannot_lock():
        return not await can_lock()

    monkeypatch.setattr(kubernetes_auth, "PERMISSION_CACHE_SECONDS", 3600)
    await wait_until(can_lock)
    assert await is_permitted("GET", "/v1/locks")
    cluster.call("DELETE", "/apis/rbac.authorization.k8s.io/v1/clusterroles/locker")
    await wait_until(cannot_lock)
    assert await is_permitted("GET", "/v1/locks")
    monkeypatch.setattr(kubernetes_auth, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + 3601))
    assert not await is_permitted("GET", "/v1/locks")


@pytest.mark.parametrize(("age", "statuses"), [(0, [200, 401]), (TICKET_TTL_SECONDS, [401, 401])])
async def test_login_request_is_single_use_and_expires(review, cluster, monkeypatch, age, statuses):
    secret, key = f"{age:064}", ec.generate_private_key(ec.SECP256R1())
    request = x509.CertificateSigningRequestBuilder(x509.Name.from_rfc4514_string("CN=a")).sign(key, hashes.SHA256())
    pem = base64.b64encode(request.public_bytes(serialization.Encoding.PEM)).decode()
    spec = {"request": pem, "signerName": LOGIN_SIGNER, "usages": ["client auth"]}
    path = "/apis/certificates.k8s.io/v1/certificatesigningrequests"
    cluster.call("POST", path, {"metadata": {"name": get_login_request_name(secret)}, "spec": spec})
    monkeypatch.setattr(kubernetes_auth, "time", SimpleNamespace(time=lambda: time.time() + age))
    assert [(await review.call_api("POST", "/v1/tickets", {"secret": secret}))[0] for _ in range(2)] == statuses
