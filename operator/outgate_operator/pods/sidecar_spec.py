"""The containers and volumes that admission injects.

They set the API server's default values explicitly, so that `verification` can compare the final pod for equality.
"""

import msgspec

from outgate.pod import (
    METRICS_PORT,
    REVIEW_AUDIENCE,
    SETTINGS_VARIABLE,
    VAULT_AUDIENCE,
    OtlpEndpoint,
    ServiceEndpoint,
    SidecarSettings,
)
from outgate.task import Task
from outgate.trust_config import CLUSTER_CA_FILE, NAMESPACE_FILE
from outgate_operator.config import InstallConfig
from outgate_operator.pods import pod_spec
from outgate_operator.pods.pod_spec import Json, get_agent_containers, get_object

_TOKEN_TTL_SECONDS = 3600
_STARTUP_TIMEOUT_SECONDS = 300


def build_settings(
    policy: str,
    task: Task,
    install: InstallConfig,
    ca: str | None,
    *,
    untrusted_by: str | None,
    inbound_ports: tuple[int, ...],
) -> SidecarSettings:
    def build_link(service: str) -> ServiceEndpoint:
        url = f"https://{install.get_dns_names(service)[0]}"
        return ServiceEndpoint(url, f"{pod_spec.TOKENS_DIR}/{service}", ca, f"{pod_spec.STATE_DIR}/outgate-ca.pem")

    vault = install.vault
    return SidecarSettings(
        policy=policy,
        state_dir=pod_spec.STATE_DIR,
        trust_dir=pod_spec.TRUST_DIR,
        review=build_link("review"),
        feed=build_link("operator"),
        vault=ServiceEndpoint(vault.address, f"{pod_spec.TOKENS_DIR}/vault", vault.ca or None)
        if vault.address
        else None,
        task=task,
        untrusted_by=untrusted_by,
        inbound_ports=inbound_ports,
        otlp=OtlpEndpoint(install.otlp.url, install.otlp.ca or None) if install.otlp.url else None,
        upstream_proxy=install.upstream_proxy or None,
        upstream_ca=install.upstream_ca or None,
        no_proxy=(*install.no_proxy, "svc", install.cluster_domain) if install.upstream_proxy else (),
    )


def build_capture_container(
    install: InstallConfig, sidecar_id: int, probe_options: list[str], inbound_ports: tuple[int, ...]
) -> Json:
    sources = [f"$({pod_spec.NODE_ADDRESSES_VARIABLE})", *install.probe_sources]
    uses_node_agent = install.capture == "node"
    container = _build_container(pod_spec.CAPTURE_CONTAINER, install, sidecar_id if uses_node_agent else 0)
    if not uses_node_agent:
        container["securityContext"]["capabilities"]["add"] = ["NET_ADMIN"]
    addresses = {"fieldRef": {"apiVersion": "v1", "fieldPath": "status.hostIPs"}}
    return container | {
        "args": [
            "capture",
            f"--id={sidecar_id}",
            f"--resolver={pod_spec.RESOLVER_DIR}",
            f"--probe-sources={','.join(sources)}",
            *probe_options,
            *(f"--inbound={port}" for port in inbound_ports),
            *([pod_spec.WAIT_OPTION] if uses_node_agent else []),
        ],
        "env": [{"name": pod_spec.NODE_ADDRESSES_VARIABLE, "valueFrom": addresses}],
        "volumeMounts": [{"name": pod_spec.RESOLVER_VOLUME, "mountPath": pod_spec.RESOLVER_DIR}],
    }


def build_sidecar_container(install: InstallConfig, sidecar_id: int, settings: SidecarSettings) -> Json:
    # Escape "$", or the kubelet would expand $(NAME) in the task's text.
    text = msgspec.json.encode(settings).decode().replace("$", "\\u0024")
    return _build_container(pod_spec.SIDECAR_CONTAINER, install, sidecar_id) | {
        "args": ["sidecar"],
        "restartPolicy": "Always",
        "env": [{"name": SETTINGS_VARIABLE, "value": text}],
        "ports": [{"name": "outgate-metrics", "containerPort": METRICS_PORT, "protocol": "TCP"}],
        "readinessProbe": {
            "httpGet": {"path": "/serving", "port": METRICS_PORT, "scheme": "HTTP"},
            "periodSeconds": 1 if settings.inbound_ports else 10,
            "timeoutSeconds": 5,
            "successThreshold": 1,
            "failureThreshold": 1,
        },
        "startupProbe": {
            "httpGet": {"path": "/ready", "port": METRICS_PORT, "scheme": "HTTP"},
            "periodSeconds": 1,
            "timeoutSeconds": 1,
            "successThreshold": 1,
            "failureThreshold": _STARTUP_TIMEOUT_SECONDS,
        },
        "volumeMounts": [
            {"name": pod_spec.STATE_VOLUME, "mountPath": pod_spec.STATE_DIR},
            {"name": pod_spec.TRUST_VOLUME, "mountPath": pod_spec.TRUST_DIR},
            # The TLS transport reads each upstream's certificate through a temporary file.
            {"name": pod_spec.TMP_VOLUME, "mountPath": "/tmp"},
            {"name": pod_spec.TOKENS_VOLUME, "mountPath": pod_spec.TOKENS_DIR, "readOnly": True},
            # The pod's default /etc/resolv.conf and /etc/hosts are shared with the agent, which can write to them.
            *(
                {"name": pod_spec.RESOLVER_VOLUME, "mountPath": f"/etc/{name}", "subPath": name, "readOnly": True}
                for name in ("resolv.conf", "hosts")
            ),
        ],
    }


def build_volumes(policy: str, *, with_api_token: bool, is_auditing: bool = False) -> list[Json]:
    audiences = {"operator": pod_spec.get_feed_audience(policy), "review": REVIEW_AUDIENCE, "vault": VAULT_AUDIENCE}
    tokens: list[Json] = [
        {"serviceAccountToken": {"path": path, "audience": audience, "expirationSeconds": _TOKEN_TTL_SECONDS}}
        for path, audience in audiences.items()
    ]
    if with_api_token:
        # With no audience, the token is for the API server.
        tokens.append({"serviceAccountToken": {"path": "kubernetes", "expirationSeconds": _TOKEN_TTL_SECONDS}})
    if with_api_token or is_auditing:
        field = {"apiVersion": "v1", "fieldPath": "metadata.namespace"}
        tokens.append({"downwardAPI": {"items": [{"path": NAMESPACE_FILE, "fieldRef": field}]}})
    if is_auditing:
        tokens.append(
            {"configMap": {"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": CLUSTER_CA_FILE}]}}
        )
    return [
        # The sidecar limits its spools to 1,280 MiB. The kubelet evicts a pod that exceeds sizeLimit.
        {"name": pod_spec.STATE_VOLUME, "emptyDir": {"sizeLimit": "1536Mi"}},
        {"name": pod_spec.TOKENS_VOLUME, "projected": {"defaultMode": 0o444, "sources": tokens}},
        {"name": pod_spec.TMP_VOLUME, "emptyDir": {"medium": "Memory", "sizeLimit": "16Mi"}},
        {"name": pod_spec.RESOLVER_VOLUME, "emptyDir": {}},
        {"name": pod_spec.TRUST_VOLUME, "emptyDir": {}},
    ]


def build_resources(install: InstallConfig, spec: Json) -> Json:
    """Return the resources of an injected container, such that the pod `spec` stays valid and Guaranteed if it was.

    Where the pod has its own request or limit for a resource, the container sets none and shares the pod's.
    """
    requests, limits = (get_object(install.sidecar_resources, kind) for kind in ("requests", "limits"))
    if all(map(_is_guaranteed, get_agent_containers(spec))):
        requests = limits = requests | limits
    pod_level = get_object(spec, "resources", "requests") | get_object(spec, "resources", "limits")
    return {
        kind: own
        for kind, quantities in (("requests", requests), ("limits", limits))
        if (own := {name: quantity for name, quantity in quantities.items() if name not in pod_level})
    }


def _is_guaranteed(container: Json) -> bool:
    requests, limits = (get_object(container, "resources", kind) for kind in ("requests", "limits"))
    return all(
        name in limits and str(requests.get(name, limits[name])) == str(limits[name]) for name in ("cpu", "memory")
    )


def _build_container(name: str, install: InstallConfig, user_id: int) -> Json:
    return {
        "name": name,
        "image": install.image,
        "imagePullPolicy": install.image_pull_policy,
        "command": ["outgate"],
        "terminationMessagePath": "/dev/termination-log",
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "runAsUser": user_id,
            "runAsGroup": user_id,
            "runAsNonRoot": user_id != 0,
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
