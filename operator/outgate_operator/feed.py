"""The policy feed: a WebSocket server that pushes each policy to the sidecars bound to it.

Reference: Pods / How edits reach sidecars

| Event | Result |
|---|---|
| A policy is deleted, or loses a pod's service account | Those pods are denied everything |
| The ConfigMap of an `upstreamCA` is missing | The policy is not `Ready`, and its pods are denied everything |
| The operator's watch stalls | An edit arrives within `operator.resync` plus 3 s and the time of a list |
| A replica loses the API server | After three times `operator.resync` it is not ready, and disconnects its sidecars |
| No replica runs | Edits are refused, except setting `locked: true`, which is delivered when a replica returns |

The operator's CA is valid for 20 years, and its certificates are renewed after a third of their lifetime. During an
upgrade, a pod that one version injects and the other checks may be refused, and its controller retries.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
from aiohttp import WSCloseCode, web

from outgate.errors import describe_error
from outgate.wire import HEARTBEAT_SECONDS, KEEPALIVE_HEADER, KEEPALIVE_SECONDS
from outgate.wire.feed import PATH, Envelope
from outgate_kubernetes.client import ApiError
from outgate_kubernetes.token_review import InvalidTokenError, review_token
from outgate_operator import metrics
from outgate_operator.api import InClusterClient
from outgate_operator.pods.pod_spec import get_feed_audience
from outgate_operator.policy_cache import PolicyCache, PolicyKey
from outgate_operator.resource_cache import get_revision
from outgate_operator.watcher import has_current_ceilings

log = logging.getLogger(__name__)

_SEND_TIMEOUT_SECONDS = 30


class FeedServer:
    """The feed's request handler.

    `get_ca_bundle` returns the PEM CAs that sidecars must trust. `login_dir` contains the upstream proxy's credentials,
    or is empty.
    """

    def __init__(
        self,
        api: InClusterClient,
        cache: PolicyCache,
        lease_seconds: float,
        get_ca_bundle: Callable[[], str],
        login_dir: str,
    ) -> None:
        self._get_ca_bundle, self._login_dir = get_ca_bundle, login_dir
        self._api, self._cache, self._lease_seconds = api, cache, lease_seconds
        self._heartbeat_seconds = min(HEARTBEAT_SECONDS, lease_seconds / 3)

    def create_application(self) -> web.Application:
        application = web.Application()
        application.router.add_get(PATH, self._handle_connection)
        return application

    async def _handle_connection(self, request: web.Request) -> web.WebSocketResponse:
        name = request.match_info["policy"]
        if not self._cache.is_fresh:
            raise web.HTTPServiceUnavailable(text="this replica's policy cache is stale")
        try:
            namespace, service_account = await self._authenticate_pod(request, name)
            if not await has_current_ceilings(self._api, self._cache, namespace):
                raise web.HTTPServiceUnavailable(text="this replica's cached ceilings are older than the API server's")
        except ApiError:
            raise web.HTTPServiceUnavailable(text="the API server cannot check the token now") from None
        socket = web.WebSocketResponse(max_msg_size=1024, compress=False, heartbeat=60, timeout=1)
        await socket.prepare(request)
        with metrics.FEEDS.track_inprogress():
            try:
                async with asyncio.TaskGroup() as group:
                    tasks = [group.create_task(self._push_envelopes(socket, (namespace, name), service_account))]
                    if KEEPALIVE_HEADER in request.headers:
                        tasks.append(group.create_task(_send_keepalives(socket)))
                    async for _ in socket:
                        pass
                    for task in tasks:
                        task.cancel()
            except ExceptionGroup as errors:
                log.error("the feed of policy %s/%s failed: %s", namespace, name, describe_error(errors))
                await socket.close(code=WSCloseCode.INTERNAL_ERROR, drain=False)
        return socket

    async def _authenticate_pod(self, request: web.Request, policy: str) -> tuple[str, str]:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        try:
            pod = await review_token(self._api, token if scheme == "Bearer" else "", get_feed_audience(policy))
        except InvalidTokenError:
            message = f'send the token of a pod that was admitted under the policy "{policy}"'
            raise web.HTTPUnauthorized(text=message) from None
        return pod.namespace, pod.service_account

    async def _push_envelopes(self, socket: web.WebSocketResponse, key: PolicyKey, service_account: str) -> None:
        """Send an envelope on each change and heartbeat.

        Close `socket` once the cache is stale, to force a failover.
        """
        last_sent = None
        with self._cache.subscribe(key) as changed, suppress(ConnectionError, TimeoutError):
            while self._cache.is_fresh:
                changed.clear()
                if envelope := self._build_envelope(key, service_account, last_sent):
                    envelope = msgspec.structs.replace(envelope, ca=self._get_ca_bundle())
                    message = (
                        msgspec.structs.replace(envelope, manifest="", metering="", source="")
                        if envelope == last_sent
                        else envelope
                    )
                    async with asyncio.timeout(_SEND_TIMEOUT_SECONDS):
                        await socket.send_bytes(msgspec.json.encode(message))
                    last_sent = envelope
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._heartbeat_seconds):
                        await changed.wait()
        await socket.close(drain=False)

    def _build_envelope(self, key: PolicyKey, service_account: str, last_sent: Envelope | None) -> Envelope | None:
        entry = self._cache.entries.get(key)
        if entry is None:
            revision = last_sent.revision if last_sent and not last_sent.uid else self._cache.revision
            return Envelope(uid="", generation=0, revision=revision, locked=True, lease=self._lease_seconds)
        locked = entry.locked or entry.spec is None or service_account not in entry.spec.service_accounts
        if not locked and not entry.manifest:
            return None
        return Envelope(
            uid=entry.raw["metadata"]["uid"],
            generation=entry.raw["metadata"]["generation"],
            revision=get_revision(entry.raw),
            locked=locked,
            lease=self._lease_seconds,
            requires=entry.required_features,
            stopped_by=tuple(entry.lock_causes),
            manifest="" if locked else entry.manifest,
            metering="" if locked else entry.metering,
            source="" if locked else entry.source,
            proxy_login="" if locked else self._read_proxy_login(),
        )

    def _read_proxy_login(self) -> str:
        """Return `username:password`. It is not cached, because the kubelet updates the Secret's files in place."""
        names = ("username", "password") if self._login_dir else ()
        return ":".join(Path(self._login_dir, name).read_text().rstrip("\r\n") for name in names)


async def _send_keepalives(socket: web.WebSocketResponse) -> None:
    with suppress(ConnectionError):
        while True:
            await socket.pong()
            await asyncio.sleep(KEEPALIVE_SECONDS)
