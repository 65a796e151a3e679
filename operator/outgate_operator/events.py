"""Kubernetes Events, which `kubectl describe` shows."""

from contextlib import suppress
from datetime import UTC, datetime

from outgate_kubernetes.client import ApiError
from outgate_operator.api import InClusterClient
from outgate_operator.pods.pod_spec import Json

MAX_MESSAGE_LENGTH = 1000
"""Limit: Characters of a message in a policy's status or in an Event. A longer one is truncated."""


def get_timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


async def post_event(
    api: InClusterClient, component: str, subject: Json, reason: str, message: str, *, warning: bool
) -> None:
    """Create an Event about `subject`, which needs `apiVersion`, `kind` and `metadata`."""
    metadata, now = subject["metadata"], get_timestamp()
    event = {
        "metadata": {"generateName": f"{metadata['name'][:200].rstrip('.-')}."},
        "involvedObject": {
            **{field: subject[field] for field in ("apiVersion", "kind")},
            **{field: metadata[field] for field in ("namespace", "name", "uid")},
        },
        "type": "Warning" if warning else "Normal",
        "reason": reason,
        "message": message[:MAX_MESSAGE_LENGTH],
        "source": {"component": component},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
    await api.call("POST", f"/api/v1/namespaces/{metadata['namespace']}/events", event)


async def post_pod_warning(api: InClusterClient, metadata: Json, reason: str, message: str) -> None:
    with suppress(ApiError):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata}
        await post_event(api, "outgate-node", pod, reason, message, warning=True)
