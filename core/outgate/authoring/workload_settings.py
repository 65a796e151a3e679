"""Suggests what audit mode kept for a workload besides its rules: inbound ports, and access to the API server."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from outgate.policy.hosts import parse_host_pattern
from outgate.protocols.authoring import SuggestedRule

_CREDENTIAL_NAME = "kubernetes-api"


def add_workload_settings(
    document: Mapping[str, Any], inbound_ports: Collection[int], suggestions: Sequence[SuggestedRule]
) -> dict[str, Any]:
    """Return `document` with `inbound_ports` and any credential that `suggestions` need, and add it to their rules."""
    spec = dict(document["spec"])
    inbound = spec.get("inbound") or {}
    http_ports = {listener["port"] for listener in inbound.get("http") or ()}
    if ports := set(inbound_ports) - http_ports:
        spec["inbound"] = {**inbound, "ports": sorted(ports.union(inbound.get("ports") or ()))}
    api_hosts = [item.rule["hosts"] for item in suggestions if _is_api_server_rule(item.rule)]
    if api_hosts:
        credentials = spec.get("credentials") or []
        name = next((item["name"] for item in credentials if "serviceAccount" in item.get("inject", {})), None)
        if name is None:
            name = _CREDENTIAL_NAME
            spec["credentials"] = [*credentials, {"name": name, "inject": {"serviceAccount": {}}}]
        for suggestion in suggestions:
            if suggestion.protocol == "http" and suggestion.rule.get("hosts") in api_hosts:
                suggestion.rule |= {"credential": name, "upstreamCA": {"configMap": "kube-root-ca.crt"}}
                suggestion.notes.append(
                    "The sidecar sends the pod's token here, if the cluster's CA verifies the host."
                )
    return {**document, "spec": spec}


def _is_api_server_rule(rule: Mapping[str, Any]) -> bool:
    """In-cluster clients dial the API server by its Service's name or address."""
    if "kubernetes" in rule:
        with suppress(ValueError):
            host = parse_host_pattern(rule["hosts"][0], "https")
            is_internal = (
                host.network.is_private if host.network else host.host.partition(".svc")[0] == "kubernetes.default"
            )
            return host.scheme == "https" and is_internal
    return False
