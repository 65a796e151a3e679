import asyncio
import io
import json
import math
import secrets
import socket
import time
from contextlib import suppress

import aiohttp
import msgspec
import pytest

from outgate.wire import KEEPALIVE_HEADER
from outgate.wire.feed import Envelope
from outgate_kubernetes.client import ApiError
from outgate_operator.api import CEILINGS_PATH, NAMESPACES_PATH, InClusterClient
from outgate_operator.policy_cache import PolicyCache
from outgate_operator.server import MAX_REVIEW_BYTES
from outgate_operator.watcher import has_current_ceilings
from tests.support.prerequisites import wait_until

POLICIES = "/apis/outgate.dev/v1alpha1/namespaces/default/agentpolicies"
NAMESPACE_PATH = "/api/v1/namespaces/default"
RULE = {"name": "api", "hosts": ["api.test"]}


class FeedClient:
    """A uniquely named policy, and a feed connection to it like a sidecar's."""

    def __init__(self, operator, client):
        self._operator, self._client = operator, client
        self.name = f"p{secrets.token_hex(4)}"
        self.path = f"{POLICIES}/{self.name}"
        self._revision = 0

    def create_policy(self, **spec):
        policy = {"apiVersion": "outgate.dev/v1alpha1", "kind": "AgentPolicy", "metadata": {"name": self.name}}
        self._operator.call("POST", POLICIES, policy | {"spec": {"serviceAccounts": ["agent"], **spec}})

    def edit_policy(self, **spec):
        self._operator.call("PATCH", self.path, {"spec": spec})

    async def connect(self, token=None, headers=(), **options):
        self.socket = await self._client.ws_connect(
            f"https://127.0.0.1:{self._operator.ports['feed']}/v1/feed/{self.name}",
            headers={"Authorization": f"Bearer {token or self._operator.create_token(self.name)}", **dict(headers)},
            **options,
            **self._operator.get_tls_options(),
        )

    async def try_connect(self):
        with suppress(aiohttp.WSServerHandshakeError):
            await self.connect()
            return True

    async def wait_for_envelope(self, predicate):
        """Return the next envelope that matches `predicate`. Reconnect if CPU load makes the replica's cache stale."""
        async with asyncio.timeout(30):
            while True:
                async for message in self.socket:
                    envelope = msgspec.json.decode(message.data, type=Envelope)
                    assert envelope.revision >= self._revision
                    self._revision = envelope.revision
                    if predicate(envelope):
                        return envelope
                await wait_until(self.try_connect)

    async def receive_rules(self):
        return json.loads((await self.wait_for_envelope(lambda message: message.manifest)).manifest).get("http", [])

    def get_condition(self, reason):
        conditions = self._operator.call("GET", self.path).get("status", {}).get("conditions", [])
        return next((message for message in conditions if message["reason"] == reason), None)


@pytest.fixture
async def client():
    async with aiohttp.ClientSession() as session:
        yield session


@pytest.fixture
async def sidecar(operator, client):
    sidecar = FeedClient(operator, client)
    sidecar.create_policy(http=[RULE])
    await wait_until(lambda: sidecar.get_condition("Compiled"))
    await wait_until(sidecar.try_connect)
    assert await sidecar.receive_rules() == [RULE]
    return sidecar


async def test_an_edit_is_pushed_and_heartbeats_renew_it(sidecar):
    sidecar.edit_policy(http=[])
    edited = await sidecar.wait_for_envelope(lambda message: message.generation == 2)
    assert json.loads(edited.manifest) == {"serviceAccounts": ["agent"]}
    heartbeat = await sidecar.wait_for_envelope(lambda message: not message.manifest)
    assert (heartbeat.generation, heartbeat.locked, heartbeat.lease) == (2, False, 1)
    assert (json.loads(edited.source)["spec"]["http"], heartbeat.source) == ([], "")


@pytest.mark.parametrize(
    "edit",
    [{"locked": True}, {"serviceAccounts": ["other"]}, {"unheardOf": 1}],
    ids=["locked", "the account removed", "invalid"],
)
async def test_locked_invalid_or_unbound_policy_sends_a_locked_envelope(sidecar, edit):
    sidecar.edit_policy(**edit)
    envelope = await sidecar.wait_for_envelope(lambda message: message.generation == 2)
    assert (envelope.locked, envelope.manifest) == (True, "")


async def test_deleted_policy_is_locked_until_recreated(operator, sidecar):
    operator.call("DELETE", sidecar.path)
    await sidecar.wait_for_envelope(lambda message: message.locked)
    sidecar.create_policy()
    assert await sidecar.receive_rules() == []


async def test_missing_config_map_locks_and_its_updates_are_pushed(operator, sidecar):
    sidecar.edit_policy(http=[RULE | {"upstreamCA": {"configMap": sidecar.name}}])
    await sidecar.wait_for_envelope(lambda message: message.locked)
    condition = await wait_until(lambda: sidecar.get_condition("UnusableConfigMap"))
    assert condition["status"] == "False"
    assert f'ConfigMap "{sidecar.name}", which is missing' in condition["message"]

    first, second = operator.pki.pem, operator.get_ca_bundle()
    operator.call(
        "POST", f"{NAMESPACE_PATH}/configmaps", {"metadata": {"name": sidecar.name}, "data": {"ca.crt": first}}
    )
    assert await sidecar.receive_rules() == [RULE | {"upstreamCA": {"pem": first}}]
    operator.call("PATCH", f"{NAMESPACE_PATH}/configmaps/{sidecar.name}", {"data": {"ca.crt": second}})
    await sidecar.wait_for_envelope(lambda message: json.dumps(second) in message.manifest)


async def test_each_change_is_reported_in_the_status_and_one_event(operator, sidecar):
    def get_event_reasons():
        events = operator.call("GET", f"{NAMESPACE_PATH}/events?fieldSelector=involvedObject.name={sidecar.name}")[
            "items"
        ]
        return sorted(message["reason"] for message in events)

    sidecar.edit_policy(locked=True)
    await wait_until(lambda: get_event_reasons() == ["Compiled", "Locked"])
    status = operator.call("GET", sidecar.path)["status"]
    assert (status["observedGeneration"], status["rules"]) == (2, 1)


@pytest.fixture
def ceiling(operator, sidecar):
    """A function that creates a ceiling whose selector matches no namespace until the test adds the label."""

    def create_ceiling(**spec):
        spec["namespaceSelector"] = {"matchLabels": {sidecar.name: "yes"}}
        manifest = {
            "apiVersion": "outgate.dev/v1alpha1",
            "kind": "ClusterAgentPolicy",
            "metadata": {"name": sidecar.name},
        }
        operator.call("POST", CEILINGS_PATH, manifest | {"spec": spec})

    yield create_ceiling
    operator.call("DELETE", CEILINGS_PATH)


def set_namespace_label(operator, name, value):
    return operator.call("PATCH", NAMESPACE_PATH, {"metadata": {"labels": {name: value}}})


async def test_a_ceiling_follows_the_namespaces_labels_and_shows_in_the_status(operator, sidecar, ceiling):
    def status():
        return operator.call("GET", sidecar.path)["status"]

    ceiling(deniedHosts=["api.test"], approvalAbove="read")
    set_namespace_label(operator, sidecar.name, "yes")
    restricted = await sidecar.wait_for_envelope(lambda message: "ceiling." in message.manifest)
    assert (restricted.generation, restricted.requires) == (1, ("ceiling-holds",))
    assert await wait_until(lambda: status().get("ceilings")) == [sidecar.name]
    assert status()["ceilingEffects"] == [f'the ClusterAgentPolicy "{sidecar.name}" denies hosts of the rule "api"']

    set_namespace_label(operator, sidecar.name, None)
    unrestricted = await sidecar.wait_for_envelope(
        lambda message: message.manifest and "ceiling" not in message.manifest
    )
    assert unrestricted.requires == ()
    await wait_until(lambda: not {"ceilings", "ceilingEffects"} & status().keys())


async def test_invalid_ceiling_locks_selected_policies_until_deleted(operator, sidecar, ceiling):
    set_namespace_label(operator, sidecar.name, "yes")
    ceiling(unheardOf=1)
    await sidecar.wait_for_envelope(lambda message: message.locked)
    assert "unheardOf" in (await wait_until(lambda: sidecar.get_condition("Ceiling")))["message"]
    operator.call("DELETE", f"{CEILINGS_PATH}/{sidecar.name}")
    assert await sidecar.receive_rules() == [RULE]


async def test_outdated_ceilings_or_labels_are_detected(operator, sidecar, ceiling, api):
    cache = PolicyCache(ttl_seconds=60)
    cache.namespaces.replace_all(operator.call("GET", NAMESPACES_PATH)["items"], 0)
    assert await has_current_ceilings(api, cache, "default")
    ceiling(deniedHosts=["api.test"])
    assert not await has_current_ceilings(api, cache, "default")
    cache.ceilings.replace_all(operator.call("GET", CEILINGS_PATH)["items"], 0)
    assert await has_current_ceilings(api, cache, "default")
    labelled = set_namespace_label(operator, sidecar.name, "yes")
    assert not await has_current_ceilings(api, cache, "default")
    cache.namespaces.update_object(labelled)
    assert await has_current_ceilings(api, cache, "default")


async def test_proxy_login_is_reloaded_and_omitted_when_locked(operator, sidecar):
    await sidecar.wait_for_envelope(lambda message: message.proxy_login == "team:first")
    (operator.directory / "password").write_text("second")
    await sidecar.wait_for_envelope(lambda message: message.proxy_login == "team:second")
    sidecar.edit_policy(locked=True)
    assert (await sidecar.wait_for_envelope(lambda message: message.locked)).proxy_login == ""


async def test_feed_sends_keepalives_when_requested(sidecar):
    await sidecar.connect(headers={KEEPALIVE_HEADER: "1"}, autoping=False)
    assert aiohttp.WSMsgType.PONG in [(await sidecar.socket.receive(30)).type for _ in range(3)]


async def test_failure_to_build_an_envelope_closes_the_feed(operator, sidecar):
    password = operator.directory / "password"
    moved = password.rename(operator.directory / "moved")
    try:
        async with asyncio.timeout(30):
            async for _ in sidecar.socket:
                pass
    finally:
        moved.rename(password)
    assert sidecar.socket.close_code == aiohttp.WSCloseCode.INTERNAL_ERROR


async def test_a_pod_is_served_only_the_policy_that_it_was_admitted_under(operator, sidecar):
    for token in (
        operator.create_token("another"),
        operator.create_token(sidecar.name, bound_to_pod=False),
        "nonsense",
    ):
        with pytest.raises(aiohttp.WSServerHandshakeError) as raised:
            await sidecar.connect(token)
        assert raised.value.status == 401


async def test_edit_during_a_stalled_watch_reaches_the_sidecar(operator, sidecar):
    with operator.proxy.drop_traffic(opened_before=time.monotonic()):
        sidecar.edit_policy(http=[])
        assert "api.test" not in (await sidecar.wait_for_envelope(lambda message: message.generation == 2)).manifest


async def test_replica_partitioned_from_the_api_server_renews_no_lease(operator, sidecar):
    with operator.proxy.drop_traffic(opened_before=math.inf):
        async with asyncio.timeout(30):
            async for _ in sidecar.socket:
                pass
        assert not operator.is_ready()
        with pytest.raises(aiohttp.WSServerHandshakeError) as raised:
            await sidecar.connect()
        assert raised.value.status == 503
    assert await sidecar.receive_rules() == [RULE]


@pytest.mark.parametrize(("path", "status"), [("inject-pods", 404), ("inject-pod", 400)])
async def test_unknown_path_or_empty_review_returns_an_error(operator, client, path, status):
    response = await client.post(
        f"https://127.0.0.1:{operator.ports['admission']}/{path}", json={}, **operator.get_tls_options()
    )
    assert response.status == status


async def test_a_new_ca_is_trusted_before_it_is_used(operator, client, sidecar):
    async def is_trusted(bundle):
        try:
            await client.get(f"https://127.0.0.1:{operator.ports['admission']}/", **operator.get_tls_options(bundle))
        except aiohttp.ClientConnectorCertificateError:
            return False
        return True

    async def is_old_ca_retired():
        assert await is_trusted(operator.get_ca_bundle())
        return not await is_trusted(old)

    old = operator.get_ca_bundle()
    operator.call("DELETE", f"{NAMESPACE_PATH}/secrets/outgate-ca")
    await wait_until(is_old_ca_retired)
    assert await is_trusted((await sidecar.wait_for_envelope(lambda message: message.ca != old)).ca)


@pytest.mark.parametrize(("extra_bytes", "status"), [(-1, 400), (1, 413)])
async def test_review_over_the_size_limit_returns_413(operator, client, extra_bytes, status):
    url, body = (
        f"https://127.0.0.1:{operator.ports['admission']}/inject-pod",
        b"{}".ljust(MAX_REVIEW_BYTES + extra_bytes),
    )
    assert (await client.post(url, data=io.BytesIO(body), **operator.get_tls_options())).status == status


async def test_request_to_an_unresponsive_api_server_times_out(operator, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.setattr("outgate_operator.api._TIMEOUT_SECONDS", 0.1)
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(listener.getsockname()[1]))
        api = InClusterClient(operator.directory)
        with pytest.raises(ApiError, match="no response"):
            await asyncio.wait_for(api.call("GET", NAMESPACE_PATH), 20)
        await api.close()
