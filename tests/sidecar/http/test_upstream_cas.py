"""CAs of the whole installation and of the whole policy, beside those of one rule."""

from types import SimpleNamespace

import pytest

from outgate.loader.documents import load_spec
from outgate.policy.findings import PolicyError
from outgate_operator.policy_cache import PolicyEntry
from outgate_sidecar.capture.oidc import IssuerUnavailableError, TokenVerifier
from tests.operator.test_chart import OperatorConfig, decode_config, render_objects
from tests.support.pki import Pki
from tests.support.sidecar import start_sidecar
from tests.support.upstream import UpstreamServer


async def test_installation_and_policy_cas_apply_wherever_no_rule_has_its_own(tmp_path, monkeypatch):
    pkis = {name: Pki(tmp_path / name, strict=True) for name in ("public", "install", "policy", "unknown")}
    monkeypatch.setenv("SSL_CERT_FILE", str(pkis["public"].file))
    spec = {"mode": "audit", "upstreamCA": {"pem": pkis["policy"].pem}}
    statuses = {}
    async with start_sidecar(tmp_path, spec, upstream_ca=pkis["install"].pem) as proxy:
        assert pkis["install"].pem in proxy.ca_file.read_text()
        for name, pki in pkis.items():
            async with UpstreamServer(pki.create_server_context("audited.test", "ruled.test", "own.test")) as upstream:
                own_rule = {"name": "own", "hosts": [f"own.test:{upstream.port}"]}
                rules = [
                    {"name": "ruled", "hosts": [f"ruled.test:{upstream.port}"]},
                    own_rule | {"upstreamCA": {"pem": pkis["unknown"].pem}},
                ]
                proxy.apply_policy(spec | {"http": rules})
                statuses[name] = [
                    (await proxy.client.get(f"https://{host}.test:{upstream.port}")).status_code
                    for host in ("audited", "ruled", "own")
                ]
    assert statuses == {name: [502, 502, 200] if name == "unknown" else [200, 200, 502] for name in pkis}


def test_policy_ca_is_validated_and_read_from_its_config_map(tmp_path):
    with pytest.raises(PolicyError, match=r"upstreamCA\.pem: this is not a certificate"):
        load_spec({"upstreamCA": {"pem": "text"}})
    entry = PolicyEntry.compile({"metadata": {"namespace": "agents"}, "spec": {"upstreamCA": {"configMap": "ca"}}})
    assert entry.config_map_names == {"ca"}
    assert 'the policy needs the ConfigMap "ca"' in entry.with_config_maps({"ca": None}).error
    assert "BEGIN CERTIFICATE" in entry.with_config_maps({"ca": {"ca.crt": Pki(tmp_path).pem}}).manifest


def test_chart_passes_its_ca_to_the_operator(tmp_path):
    pem = Pki(tmp_path).pem
    assert (
        decode_config(render_objects(f"upstreamCA={pem}"), "outgate-operator", OperatorConfig).install.upstream_ca
        == pem
    )


async def test_installation_ca_verifies_the_issuer_of_inbound_tokens(tmp_path):
    pki = Pki(tmp_path / "pki")
    async with (
        UpstreamServer(pki.create_server_context("127.0.0.1")) as issuer,
        start_sidecar(tmp_path, {}, upstream_ca=pki.pem) as proxy,
    ):
        listener = SimpleNamespace(issuer=f"https://127.0.0.1:{issuer.port}", issuer_ca=None, audience="agent")
        verifier = TokenVerifier(listener, lambda: proxy.sidecar.session.policy, proxy.sidecar.dialer)
        with pytest.raises(IssuerUnavailableError):
            await verifier.verify_token("token")
    assert [request.target for request in issuer.requests] == ["/.well-known/openid-configuration"]
