"""The node agent for `capture: node`, which loads nftables rules for each local pod whose capture container waits.

The rule options come from the API server, never from the pod, whose processes are untrusted. The capture container
reruns with a new container id in each new sandbox, so a pod or node restart needs no special handling.
"""

import asyncio
import logging
import signal
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode

from aiohttp import web
from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector

from outgate.errors import describe_error
from outgate.pod import POLICY_LABEL
from outgate_kubernetes.client import ApiError
from outgate_operator.api import InClusterClient
from outgate_operator.events import post_pod_warning
from outgate_operator.http_server import create_health_application, serve_application
from outgate_operator.pods import pod_spec
from outgate_operator.pods.pod_spec import Json, get_list, get_object
from outgate_operator.resource_cache import get_revision

log = logging.getLogger(__name__)

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)
CAPTURES = Counter("outgate_node_captures", "Attempts to load a pod's rules.", ["result"], registry=REGISTRY)
WAITING = Gauge("outgate_node_waiting_pods", "Pods on this node that wait for their rules.", registry=REGISTRY)

_WATCH_SECONDS = 30
_RETRY_SECONDS = 2
MAX_CONCURRENT_CAPTURES = 4
"""Limit: Pods captured concurrently on one node. The rest are queued."""


class CaptureRequest(NamedTuple):
    """One run of a pod's capture container, with its command-line options."""

    pod_uid: str
    container_id: str
    options: tuple[str, ...]


def get_capture_request(pod: Json) -> CaptureRequest | None:
    options = get_list(pod_spec.get_init_container(pod["spec"], pod_spec.CAPTURE_CONTAINER), "args")
    status = pod_spec.get_capture_status(pod)
    container_id = status.get("containerID", "").rpartition("/")[2]
    if pod_spec.WAIT_OPTION not in options or "running" not in get_object(status, "state") or not container_id:
        return None
    addresses = ",".join(item["ip"] for item in get_list(pod["status"], "hostIPs"))
    expanded = (item.replace(f"$({pod_spec.NODE_ADDRESSES_VARIABLE})", addresses) for item in options)
    return CaptureRequest(pod["metadata"]["uid"], container_id, tuple(expanded))


class NodeAgent:
    """Watches the pods on `node`, and runs one task per capture request.

    `load_rules` blocks and may raise `OSError`.
    """

    def __init__(self, api: InClusterClient, node: str, load_rules: Callable[[CaptureRequest], None]) -> None:
        self._api, self._load_rules = api, load_rules
        self._pods_path = "/api/v1/pods?" + urlencode(
            {"fieldSelector": f"spec.nodeName={node}", "labelSelector": POLICY_LABEL}
        )
        self._captures: dict[str, tuple[CaptureRequest, asyncio.Task[None]]] = {}
        self._semaphore = asyncio.Semaphore(MAX_CONCURRENT_CAPTURES)
        self.is_watching = False

    async def run(self) -> None:
        while True:
            try:
                listing = await self._api.list_objects(self._pods_path, only_metadata=False)
                for uid in self._captures.keys() - {pod["metadata"]["uid"] for pod in get_list(listing, "items")}:
                    self._cancel_capture(uid)
                for pod in get_list(listing, "items"):
                    self._reconcile_pod(pod)
                self.is_watching = True
                async for event_type, pod in self._api.watch(self._pods_path, get_revision(listing), _WATCH_SECONDS):
                    if event_type == "DELETED":
                        self._cancel_capture(pod["metadata"]["uid"])
                    else:
                        self._reconcile_pod(pod)
            except ApiError as error:
                self.is_watching = False
                log.warning("Cannot watch this node's pods: %s", error)
                await asyncio.sleep(1)

    def _reconcile_pod(self, pod: Json) -> None:
        uid, request = pod["metadata"]["uid"], get_capture_request(pod)
        if uid in self._captures and self._captures[uid][0] == request:
            return
        self._cancel_capture(uid)
        if request:
            self._captures[uid] = request, asyncio.create_task(self._capture_until_loaded(pod["metadata"], request))

    def _cancel_capture(self, uid: str) -> None:
        if capture := self._captures.pop(uid, None):
            capture[1].cancel()

    async def _capture_until_loaded(self, metadata: Json, request: CaptureRequest) -> None:
        """Retry after any exception, so that it neither blocks this pod indefinitely nor affects other pods."""
        while True:
            try:
                return await self._capture_pod(metadata, request)
            except Exception as error:
                log.error("Capture of pod %s failed, and will be retried: %s", metadata["uid"], describe_error(error))
            await asyncio.sleep(_RETRY_SECONDS)

    async def _capture_pod(self, metadata: Json, request: CaptureRequest) -> None:
        last_message = None
        with WAITING.track_inprogress():
            while True:
                try:
                    async with self._semaphore:
                        await asyncio.to_thread(self._load_rules, request)
                except OSError as error:
                    CAPTURES.labels("failed").inc()
                    # Pod status is delayed, so the container may have exited. In that case this task is cancelled
                    # during the sleep, before it reports an error.
                    await asyncio.sleep(_RETRY_SECONDS)
                    if str(error) != last_message:
                        last_message = str(error)
                        log.warning("Cannot capture %s/%s: %s", metadata["namespace"], metadata["name"], last_message)
                        await post_pod_warning(self._api, metadata, "NotCaptured", last_message)
                else:
                    CAPTURES.labels("loaded").inc()
                    log.info("Captured %s/%s", metadata["namespace"], metadata["name"])
                    return


async def run_node_agent(node: str, port: int, account_dir: Path, load_rules: Callable[[CaptureRequest], None]) -> None:
    """Run until SIGTERM or SIGINT. Loaded rules stay in each pod's network namespace after exit."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    api = InClusterClient(account_dir)
    agent = NodeAgent(api, node, load_rules)
    application: web.Application = create_health_application(lambda: agent.is_watching, REGISTRY)
    try:
        async with serve_application(application, None, port), asyncio.TaskGroup() as group:
            task = group.create_task(agent.run())
            for signal_number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(signal_number, task.cancel)
    finally:
        await api.close()
