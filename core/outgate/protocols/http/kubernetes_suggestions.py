"""Accumulates recorded requests to a Kubernetes API server, and suggests `kubernetes` rules for them."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.matchers.kubernetes_operations import OPERATION_TARGETS
from outgate.protocols.http.matchers.kubernetes_requests import (
    DISCOVERY_PATH,
    KubernetesRequest,
    parse_resource_request,
)
from outgate.protocols.http.matchers.kubernetes_resources import BUILT_IN_GROUPS, PLURAL_BY_ALIAS

_BUILT_IN_RESOURCES = frozenset(PLURAL_BY_ALIAS.values())


def is_kubernetes_request(action: HttpAction) -> bool:
    """Many other APIs have paths such as /api/v1/events, so only a path that they are unlikely to have counts."""
    match = re.match(
        r"/(?:api|apis/([^/]+))/v\d\w*/(?:namespaces/[^/]+/(\w+)|(pods|nodes|deployments)\b)", action.target
    )
    return bool(match and (match[1] or "") in BUILT_IN_GROUPS and (match[2] or match[3]) in _BUILT_IN_RESOURCES)


@dataclass
class KubernetesUsage:
    """`resources` is keyed by namespace, API group, and `read`, a verb or an operation."""

    resources: dict[tuple[str, str, str], set[str]] = field(default_factory=lambda: defaultdict(set))
    max_replicas: int = 0

    def add_request(self, action: HttpAction) -> bool:
        """Return whether a `kubernetes` rule can match `action`. Raise `ValueError` if none should."""
        path = action.target.partition("?")[0]
        request = parse_resource_request(action, path)
        if request is None:
            return action.method == "GET" and DISCOVERY_PATH.fullmatch(path) is not None
        if not re.fullmatch(r"[a-z0-9.-]*", request.namespace + request.group + request.resource + request.subresource):
            raise ValueError("no rule can name its namespace or resource")
        name, value = request.operation
        if name in OPERATION_TARGETS:
            self.max_replicas = max(self.max_replicas, value if name == "scale" else 0)
            self.resources[request.namespace, request.group, name].add(request.resource)
        else:
            self.resources[request.namespace, request.group, _get_access(request)].add(
                f"{request.resource}/{request.subresource}".rstrip("/")
            )
        return True

    def generate_rules(self) -> Iterator[dict[str, Any]]:
        """Yield rules without hosts. A write by verb can mount any Secret, so it needs approval, as a Secret does."""
        # Operations come first, because a rule for their verb would match them too.
        for key in sorted(self.resources, key=lambda key: (key[2] not in OPERATION_TARGETS, key)):
            (namespace, group, access), resources = key, self.resources[key]
            matcher: dict[str, Any] = {"apiGroups": [group], "resources": sorted(resources)}
            matcher |= {"namespaces": [namespace]} if namespace else {}
            rule: dict[str, Any] = {"name": access, "kubernetes": matcher}
            if access in OPERATION_TARGETS:
                matcher["operations"] = [access]
                matcher |= {"replicas": {"max": self.max_replicas}} if access == "scale" else {}
                rule["class"] = "write"
            elif access == "secrets":
                rule["effect"] = "approve"
            elif access != "read":
                matcher["verbs"] = ["create" if access == "connect" else access]
                rule |= {"class": "destructive" if "delete" in access else "write", "effect": "approve"}
                rule |= {"upgrade": True} if access == "connect" else {}
            yield rule


def _get_access(request: KubernetesRequest) -> str:
    if request.subresource in ("exec", "attach", "portforward"):
        return "connect"
    if request.verb in ("get", "list", "watch"):
        return "secrets" if request.resource == "secrets" else "read"
    return request.verb
