"""An asynchronous interface to Vault's HTTP API, with typed responses and errors."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import msgspec

from outgate.escaping import escape_control_characters
from outgate.secret import Secret
from outgate_sidecar.credentials.backend import CredentialError, VaultSealedError, VaultUnreachableError
from outgate_sidecar.credentials.vault.seal_detection import (
    MAX_SEALED_RESPONSES,
    ROUTINE_SAMPLE_COUNT,
    NodeState,
    SealDetector,
)

if TYPE_CHECKING:
    import hvac

    from outgate_sidecar.credentials.vault.transport import VaultTransport

type VaultRequest = Callable[[hvac.Client], Any]
"""Makes one call of hvac's client, and returns its result."""

MAX_CONCURRENT_REQUESTS = 4
"""Limit: Concurrent requests to Vault. Beyond it, requests are queued."""
RESPONSE_TIMEOUT_SECONDS = 10
"""Limit: The wait for a response from Vault. Beyond it, Vault is treated as unreachable."""
SEAL_STATUS_TIMEOUT_SECONDS = 2
# A standby or replica returns 412, without acting on the request, until it has replicated the login or write before it.
STALE_NODE_RETRY_SECONDS = (0.1, 0.5, 1.0, 2.0)


class VaultAuthInfo(msgspec.Struct, frozen=True):
    client_token: str
    lease_duration: int
    renewable: bool

    def __repr__(self) -> str:
        return "<auth>"


class VaultResponse(msgspec.Struct, frozen=True):
    data: dict[str, Any] | None = None
    auth: VaultAuthInfo | None = None
    lease_id: str = ""
    lease_duration: int = 0
    renewable: bool = False
    errors: tuple[str, ...] | None = None

    def __repr__(self) -> str:
        return "<response>"


class VaultRejectedError(CredentialError):
    """Vault returned a 4xx status. `vault_message` is its error text, which may quote the request."""

    metric_label = "rejected"

    def __init__(self, path: str, status: int, vault_message: str) -> None:
        hint = {
            403: "`outgate vault-policy` prints the Vault policy that is needed",
            404: "check mount, path and kvVersion",
        }.get(status, "Vault's own log has the cause")
        super().__init__(f"Vault answered {status} for {path}: {hint}.")
        self.status = status
        self.vault_message = vault_message


def sanitize_vault_message(vault_message: str) -> str:
    return escape_control_characters(" ".join(vault_message.split())[:200])


class _NodeHealth(msgspec.Struct):
    sealed: bool
    standby: bool = False


class _Connector:
    """Threads, and the pool of connections that they share."""

    def __init__(self, address: str, ca_pem: str | None, thread_count: int, timeout_seconds: float) -> None:
        self._address, self._ca_pem, self._timeout_seconds = address, ca_pem, timeout_seconds
        self._transport: VaultTransport | None = None
        self._transport_lock = threading.Lock()
        self._executor = ThreadPoolExecutor(thread_count, "vault")

    async def send(
        self, request: VaultRequest, token: Secret | None = None, namespace: str | None = None
    ) -> tuple[str, int, bytes]:
        return await asyncio.get_running_loop().run_in_executor(
            self._executor, lambda: self._get_transport().send(request, token, namespace, self._timeout_seconds)
        )

    def _get_transport(self) -> VaultTransport:
        with self._transport_lock:
            if self._transport is None:
                # Import in the worker thread, to delay neither start-up nor the event loop.
                from outgate_sidecar.credentials.vault import metrics  # noqa: F401
                from outgate_sidecar.credentials.vault.transport import VaultTransport

                self._transport = VaultTransport(self._address, self._ca_pem)
            return self._transport

    def drop_connections(self) -> None:
        """Make the next request connect again, so that a load balancer can select another node."""
        if self._transport:
            self._transport.close()

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)
        self.drop_connections()


class VaultApi:
    def __init__(self, address: str, ca_pem: str | None) -> None:
        self._connector = _Connector(address, ca_pem, MAX_CONCURRENT_REQUESTS, RESPONSE_TIMEOUT_SECONDS)
        # A separate thread, so that slow reads cannot delay seal detection.
        self._seal_connector = _Connector(address, ca_pem, 1, SEAL_STATUS_TIMEOUT_SECONDS)
        self._seal_detector = SealDetector(self._read_node_state)

    async def check_seal(self) -> None:
        with _measure_operation("seal-status"):
            await self._seal_detector.check_seal()

    async def _read_node_state(self) -> NodeState:
        _, status, content = await self._seal_connector.send(_request_health)
        try:
            health = msgspec.json.decode(content, type=_NodeHealth)
        except ValueError:
            self._seal_connector.drop_connections()
            raise VaultUnreachableError(f"Vault's address returned {status} with an invalid body.") from None
        if not (health.sealed or health.standby):
            return NodeState.ACTIVE
        self._seal_connector.drop_connections()
        return NodeState.SEALED if health.sealed else NodeState.STANDBY

    async def call(
        self,
        operation: str,
        request: VaultRequest,
        token: Secret | None = None,
        namespace: str | None = None,
    ) -> VaultResponse:
        """Run `request` in a thread. `operation` is a metric label.

        Raise `VaultUnreachableError`, `VaultSealedError` or `VaultRejectedError` on failure.
        """
        detector = self._seal_detector
        with _measure_operation(operation):
            # A sealed node does not act on a request, so any request can be repeated at another node.
            for _ in range(ROUTINE_SAMPLE_COUNT if detector.is_sealed else MAX_SEALED_RESPONSES):
                try:
                    response = await self._call_node(request, token, namespace)
                except VaultSealedError:
                    self._connector.drop_connections()
                else:
                    detector.is_sealed = False
                    return response
            detector.is_sealed = True
            raise VaultSealedError

    async def _call_node(self, request: VaultRequest, token: Secret | None, namespace: str | None) -> VaultResponse:
        for retry_delay_seconds in (*STALE_NODE_RETRY_SECONDS, None):
            path, status, content = await self._connector.send(request, token, namespace)
            if status != 412 or retry_delay_seconds is None:
                break
            await asyncio.sleep(retry_delay_seconds)
        return _parse_response(path, status, content)

    def close(self) -> None:
        self._connector.close()
        self._seal_connector.close()


def _request_health(client: hvac.Client) -> Any:
    """A proxy may replace the body of an error status, so every state is requested with status 200."""
    return client.sys.read_health_status(method="GET", standby_code=200, sealed_code=200, uninit_code=200)


def _parse_response(path: str, status: int, content: bytes) -> VaultResponse:
    try:
        response = msgspec.json.decode(content or b"{}", type=VaultResponse)
    except ValueError:
        raise VaultUnreachableError(f"Vault's address returned {status} with an invalid body.") from None
    vault_message = " ".join(response.errors or ())
    # Status 503 alone is ambiguous: load balancers return it, and so does Vault during a leader election.
    if status == 503 and "sealed" in vault_message:
        raise VaultSealedError
    if status in (400, 401, 403, 404, 405):
        raise VaultRejectedError(path, status, vault_message)
    if status not in (200, 204):
        raise VaultUnreachableError(f"Vault answered {status} for {path}.")
    return response


@contextmanager
def _measure_operation(operation: str) -> Iterator[None]:
    start_time = time.monotonic()
    try:
        yield
    except CredentialError as error:
        _record_metrics(operation, error.metric_label, time.monotonic() - start_time)
        raise
    _record_metrics(operation, "ok", time.monotonic() - start_time)


def _record_metrics(operation: str, outcome: str, duration_seconds: float) -> None:
    from outgate_sidecar.credentials.vault import metrics

    metrics.REQUESTS.labels(operation, outcome).inc()
    metrics.REACHABLE.set(outcome != "outage")
    if outcome != "outage":
        metrics.SEALED.set(outcome == "sealed")
        metrics.REQUEST_DURATION.observe(duration_seconds)
