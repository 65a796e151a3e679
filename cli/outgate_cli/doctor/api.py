"""The Kubernetes client for checks, and accessors for pod status."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec
from kubernetes import client
from kubernetes.stream import stream
from websocket import WebSocketException

from outgate.checks import Check, create_failed_check, create_warning_check
from outgate_cli.oncall.cluster import ClusterClient

Json = dict[str, Any]

EXEC_TIMEOUT_SECONDS = 120
"""Limit: The checks that `outgate doctor` runs in one container. Beyond it, they are reported as failed."""


class ClusterApiError(Exception):
    """The API server refused a request or returned unusable data."""


class DoctorClient(ClusterClient):
    def request_json(self, method: str, path: str, body: Json | None = None) -> tuple[int, Json]:
        response = self.request(method, path, body)
        try:
            return response.status, msgspec.json.decode(response.read(), type=Json)
        except msgspec.DecodeError:
            return response.status, {"message": f"The API server answered {response.status}."}

    def get_or_none(self, path: str) -> Json | None:
        status, document = self.request_json("GET", path)
        if status not in (200, 404):
            raise ClusterApiError(document.get("message", status))
        return document if status == 200 else None

    def list_items(self, path: str) -> list[Json]:
        return (self.get_or_none(path) or {}).get("items") or []

    def check_in_container(self, pod: Json, container: str, component: str) -> list[Check]:
        """Execute `outgate doctor --inside COMPONENT` in `container` and decode its results."""
        name, namespace = pod["metadata"]["name"], pod["metadata"]["namespace"]
        execute = client.CoreV1Api(self.client).connect_get_namespaced_pod_exec
        options = {"container": container, "command": ["outgate", "doctor", "--inside", component], "stdout": True}
        try:
            exec_stream = stream(execute, name, namespace, **options, _preload_content=False)
            exec_stream.run_forever(EXEC_TIMEOUT_SECONDS)
            output = exec_stream.read_stdout(0)
            exec_stream.close()
        except client.ApiException, WebSocketException, AttributeError:
            raise ClusterApiError(f"No command can be run in the container {container} of {name}.") from None
        try:
            return msgspec.json.decode(output, type=list[Check])
        except msgspec.DecodeError:
            fix = f"Run `kubectl exec -n {namespace} {name} -c {container} -- outgate doctor --inside {component}`."
            return [create_failed_check(component, "The checks in its container did not finish.", fix)]


def run_checks(name: str, checks: Callable[[], Iterable[Check]]) -> Iterator[Check]:
    """Yield from `checks`. A `ClusterApiError` becomes a warning, so that the remaining checks still run."""
    try:
        yield from checks()
    except ClusterApiError as error:
        yield create_warning_check(name, f"Not checked. {error}", "Run this as a cluster admin.")


def describe_pod_failure(pod: Json) -> str:
    """Describe the first waiting container, or else the first unmet condition or the phase."""
    status = pod["status"]
    for container in _list_container_statuses(pod):
        if waiting := container["state"].get("waiting"):
            last_state = container.get("lastState", {}).get("terminated") or waiting
            message = last_state.get("message", "").strip().rpartition("\n")[2]
            return f"{container['name']}: {waiting.get('reason')}{message and f' ({message})'}"
    unmet = [condition for condition in status.get("conditions", ()) if condition["status"] != "True"]
    return str(unmet[0].get("message") or unmet[0].get("reason")) if unmet else str(status.get("phase"))


def is_running(pod: Json, container: str) -> bool:
    return any(status["name"] == container and "running" in status["state"] for status in _list_container_statuses(pod))


def _list_container_statuses(pod: Json) -> list[Json]:
    return [*pod["status"].get("initContainerStatuses", ()), *pod["status"].get("containerStatuses", ())]
