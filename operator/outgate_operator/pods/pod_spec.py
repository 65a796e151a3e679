"""The names of the injected containers, volumes and directories, and accessors for a pod's JSON."""

from typing import Any

from outgate.pod import OPERATOR_AUDIENCE

Json = dict[str, Any]

CAPTURE_CONTAINER = "outgate-capture"
SIDECAR_CONTAINER = "outgate-sidecar"

# Makes the capture container wait for the node agent to load the rules.
WAIT_OPTION = "--wait"
# An environment variable of the capture container.
NODE_ADDRESSES_VARIABLE = "NODE_ADDRESSES"

STATE_VOLUME = "outgate-state"
TOKENS_VOLUME = "outgate-tokens"
RESOLVER_VOLUME = "outgate-resolver"
TRUST_VOLUME = "outgate-trust"
TMP_VOLUME = "outgate-tmp"
VOLUMES = (STATE_VOLUME, TMP_VOLUME, TOKENS_VOLUME, RESOLVER_VOLUME, TRUST_VOLUME)

STATE_DIR = "/var/run/outgate/state"
TOKENS_DIR = "/var/run/outgate/tokens"
RESOLVER_DIR = "/var/run/outgate/resolver"
TRUST_DIR = "/var/run/outgate/trust"

AUDIENCE_PREFIX = "outgate-"

# The sidecar uses one value from this range as both uid and gid. A user namespace may map no id above 65535.
SIDECAR_IDS = range(40_000, 60_000)


class AdmissionError(Exception):
    """An object is not admitted. The message states the cause and the fix."""


def get_feed_audience(policy: str) -> str:
    """Return the token audience for `policy`. The signed audience proves the binding, so the feed reads no pods."""
    return f"{OPERATOR_AUDIENCE}/{policy}"


def get_list(parent: Json, key: str) -> list[Any]:
    return parent.get(key) or []


def get_object(parent: Json, *keys: str) -> Json:
    for key in keys:
        parent = parent.get(key) or {}
    return parent


def get_init_container(spec: Json, name: str) -> Json:
    return next((container for container in get_list(spec, "initContainers") if container.get("name") == name), {})


def get_capture_status(pod: Json) -> Json:
    statuses = get_list(get_object(pod, "status"), "initContainerStatuses")
    return next((status for status in statuses if status.get("name") == CAPTURE_CONTAINER), {})


def get_agent_containers(spec: Json) -> list[Json]:
    init_containers = [
        item
        for item in get_list(spec, "initContainers")
        if item.get("name") not in (CAPTURE_CONTAINER, SIDECAR_CONTAINER)
    ]
    return [*init_containers, *get_list(spec, "containers"), *get_list(spec, "ephemeralContainers")]


def get_sidecar_id(spec: Json) -> int | None:
    user_id = get_object(get_init_container(spec, SIDECAR_CONTAINER), "securityContext").get("runAsUser")
    return user_id if isinstance(user_id, int) and user_id > 0 else None


def get_run_as_id(spec: Json, container: Json, field: str) -> int | None:
    """Return the effective `runAsUser` or `runAsGroup` of `container`, or None if the image determines it."""
    container_value: int | None = get_object(container, "securityContext").get(field)
    return get_object(spec, "securityContext").get(field) if container_value is None else container_value


def get_service_account(spec: Json) -> str:
    return spec.get("serviceAccountName") or spec.get("serviceAccount") or "default"


def get_token_audiences(volume: Json) -> list[str]:
    """Return the audience of each service account token in `volume`. An empty audience means the API server."""
    sources = get_list(get_object(volume, "projected"), "sources")
    return [
        get_object(source, "serviceAccountToken").get("audience") or ""
        for source in sources
        if "serviceAccountToken" in source
    ]
