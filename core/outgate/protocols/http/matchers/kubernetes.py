"""Matches the Kubernetes API by verb, resource, subresource, namespace and name, as its authorizer reads them.

Reference: HTTP / Kubernetes requests

The API must be at the root of its host. Discovery is permitted, and impersonation is refused. `exec`, `attach`,
`portforward` and `proxy` count as `create`, even by GET, and the first three also need `upgrade: true`. With
`namespaces`, a request across all namespaces does not match. With `names`, neither a create nor an unfiltered list
matches, and a proxy's scheme and port must be listed as in a Role; `kubernetes.name` in a `when` has neither.

A deny rule also matches other requests with the same effect. An approve rule holds an eviction and a proxy with a port,
and keeps a later rule from allowing the rest.

| A rule for | Also matches |
|---|---|
| A resource | Its subresources |
| A name or namespace | Any collection that could include it, and a proxy to `[scheme:]name[:port]` |
| `get` | `list`, `watch` and a proxied GET. For Secrets also `patch` and `deletecollection`, which return them |
| `create` | Server-side apply, and a PUT of the resources that it creates, such as Services and Roles |
| `update` or `patch` | Each other, and a pod's binding |
| `delete` | `deletecollection`, a pod's eviction, and deleting the namespace |
| `pods/exec`, `attach`, `portforward`, `log` | Those below `nodes/NAME/proxy`. For `exec`, an ephemeral container |
| `*/scale`, `pods/binding`, `events` | An update of the whole object, `bindings`, and the other group of events |
"""

import re
from collections.abc import Iterator, Sequence
from http import HTTPStatus

import msgspec
from msgspec.structs import replace

from outgate.action import ActionPart, BodyNeededError
from outgate.model.base import Effect
from outgate.model.http import KubernetesSpec
from outgate.policy.findings import FindingCollector
from outgate.policy.paths import format_variant
from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.matchers import (
    MatcherKind,
    RefusalResponse,
    format_refusal_message,
)
from outgate.protocols.http.matchers.kubernetes_examples import generate_examples
from outgate.protocols.http.matchers.kubernetes_operations import (
    OPERATION_TARGETS,
    UNVERIFIED,
)
from outgate.protocols.http.matchers.kubernetes_requests import (
    CONNECT_SUBRESOURCES,
    DISCOVERY_PATH,
    READ_VERBS,
    RESOURCE_PATH,
    VERB_BY_METHOD,
    KubernetesRequest,
    parse_resource_request,
    strip_scheme_and_port,
)
from outgate.protocols.http.matchers.kubernetes_resources import PLURAL_BY_ALIAS
from outgate.protocols.http.matchers.normalization import NamePatterns
from outgate.reasons import ActionRefusedError, Reason

_ALL_VERBS = READ_VERBS | {*VERB_BY_METHOD.values(), "deletecollection"}
# The other verbs that a deny rule for each verb must also match.
_EQUIVALENT_VERBS = {
    "get": READ_VERBS,
    "list": {"watch"},
    "update": {"patch"},
    "patch": {"update"},
    "delete": {"deletecollection"},
}
# The kubelet's endpoints, below nodes/NAME/proxy, and the subresource of a pod that each provides.
_KUBELET_ENDPOINTS = {
    "exec": "exec",
    "run": "exec",
    "attach": "attach",
    "portforward": "portforward",
    "containerlogs": "log",
    "logs": "log",
    "pods": "",
    "runningpods": "",
}
# A PUT of one of these creates the object if it is missing.
_CREATED_BY_UPDATE = frozenset(
    [
        "services",
        "endpoints",
        "events",
        "leases",
        "limitranges",
        "roles",
        "rolebindings",
        "clusterroles",
        "clusterrolebindings",
    ]
)
_CLUSTER_SCOPED = frozenset(
    [
        "namespaces",
        "nodes",
        "persistentvolumes",
        "clusterroles",
        "clusterrolebindings",
        "customresourcedefinitions",
        "storageclasses",
    ]
)


def _generate_equivalents(request: KubernetesRequest) -> Iterator[KubernetesRequest]:
    """Yield `request` and every other request whose effect it has."""
    yield request
    if request.applies or (request.verb == "update" and request.resource in _CREATED_BY_UPDATE):
        yield replace(request, verb="create")
    if request.verb in ("update", "patch") and not request.subresource:
        yield replace(request, subresource="scale")
    if request.subresource == "proxy":
        yield replace(request, verb=VERB_BY_METHOD[request.method])
    if request.resource == "events" and request.group in ("", "events.k8s.io"):
        yield replace(request, group="" if request.group else "events.k8s.io")
    if request.group:
        return
    match request.verb, request.resource, request.subresource:
        case "create", "pods", "eviction":
            yield replace(request, verb="delete", subresource="")
        case "create", "pods", "binding":
            yield replace(request, verb="update", subresource="")
        case "create", "bindings", "":
            yield from _generate_equivalents(replace(request, resource="pods", subresource="binding"))
        case "update" | "patch", "pods", "ephemeralcontainers":
            yield replace(request, verb="create", subresource="exec")
        case "patch" | "deletecollection", "secrets", "":
            # The response contains the Secrets, even for an empty patch or a dry run.
            yield replace(request, verb="get" if request.name else "list")
        case _, "nodes", "proxy":
            yield from _generate_kubelet_equivalents([segment.lower() for segment in request.proxy_path if segment])


def _generate_kubelet_equivalents(segments: list[str]) -> Iterator[KubernetesRequest]:
    endpoint, namespace, name = [*segments, "", "", ""][:3]
    if (subresource := _KUBELET_ENDPOINTS.get(endpoint)) is None:
        return
    if endpoint == "logs" or not subresource:
        yield KubernetesRequest(summary="", verb="list", resource="pods", subresource=subresource)
    else:
        verb = "create" if subresource in CONNECT_SUBRESOURCES else "get"
        yield KubernetesRequest(
            summary="", verb=verb, resource="pods", subresource=subresource, namespace=namespace, name=name
        )


def _parse_resource(text: str) -> tuple[str, str]:
    if not re.fullmatch(r"[a-z0-9*-]+(/[a-z0-9*-]+)?", text):
        raise ValueError(f'"{text}" is not a resource; write its plural in lower case, as in pods or pods/log')
    resource, _, subresource = text.partition("/")
    return resource, subresource


def _parse_resources(texts: Sequence[str], effect: Effect, report: FindingCollector) -> list[tuple[str, str]]:
    """A singular or short name is a warning, since it may be a custom resource's plural. It never widens an allow."""
    resources = list(report.parse_items(texts, _parse_resource))
    for index, text in enumerate(texts):
        alias, _, subresource = text.partition("/")
        if plural := PLURAL_BY_ALIAS.get(alias):
            report.for_field(index).add_warning(
                f'"{alias}" is not the name that the API uses; did you mean "{plural}"?'
            )
            resources += [(plural, subresource)] if effect is Effect.DENY else []
    return resources


def _validate_operations(spec: KubernetesSpec, report: FindingCollector) -> None:
    if spec.operations and spec.verbs:
        report.for_field("verbs").add_error("operations decide the verbs; move verbs to a rule of their own")
    if spec.replicas and "scale" not in (spec.operations or ()):
        report.for_field("replicas").add_error("replicas bounds the operation scale; add operations: [scale]")
    if spec.replicas and spec.replicas.max is not None and spec.replicas.min > spec.replicas.max:
        report.for_field("replicas").add_error(f"min is {spec.replicas.min} and max is {spec.replicas.max}; swap them")


class KubernetesMatcher:
    def __init__(self, spec: KubernetesSpec, effect: Effect, report: FindingCollector) -> None:
        denies = effect is Effect.DENY
        self._needs_approval = effect is Effect.APPROVE
        for field, name in zip(spec.__struct_fields__, spec.__struct_encode_fields__, strict=True):
            if getattr(spec, field) == ():
                report.for_field(name).add_error(f"the list is empty; add an item or remove {name}")
        _validate_operations(spec, report)
        self._operations = spec.operations or ()
        self._replicas = spec.replicas
        self._lists_resources = spec.resources is not None
        verbs = set(spec.verbs or (_ALL_VERBS if denies else READ_VERBS))
        self._denies = denies
        self._verbs = (
            _ALL_VERBS if "*" in verbs else verbs.union(*(_EQUIVALENT_VERBS.get(verb, ()) for verb in verbs if denies))
        )
        self._groups = NamePatterns(spec.api_groups or ["*"], normalized=denies)
        self._namespaces = NamePatterns(spec.namespaces or ["*"], normalized=denies)
        self._names = NamePatterns(spec.names or ["*"], normalized=denies)
        self._proxied_names = NamePatterns(map(strip_scheme_and_port, spec.names or ["*"]), normalized=denies)
        resources = _parse_resources(spec.resources or ["*"], effect, report.for_field("resources"))
        self._is_namespaced = not _CLUSTER_SCOPED.issuperset(
            name for name, _ in resources if name not in PLURAL_BY_ALIAS
        )
        self._resources = [
            (
                NamePatterns([resource], normalized=denies),
                NamePatterns([subresource or ("*" if denies else "")], normalized=denies),
            )
            for resource, subresource in resources
        ]
        self._connects = {
            connect for text in spec.resources or () for connect in CONNECT_SUBRESOURCES if text.endswith(f"/{connect}")
        }
        if self._connects and not denies and "create" not in self._verbs:
            report.for_field("verbs").add_error(
                f"{min(self._connects)} counts as create, whatever the method; add create"
            )
        self.permits = ", ".join(self._operations or sorted(self._verbs - READ_VERBS)) or None

    def parse_parts(self, action: HttpAction, path: str) -> Sequence[ActionPart]:
        path = format_variant(path)
        match = RESOURCE_PATH.fullmatch(path)
        if action.method not in VERB_BY_METHOD and not match:
            return ()
        if any(name.startswith(b"impersonate-") for name in action.headers):
            raise ActionRefusedError(
                Reason.AMBIGUOUS, "A kubernetes rule refuses a request that impersonates another user."
            )
        if request := parse_resource_request(action, path, reads_delete_options=self._needs_approval):
            return (request,)
        if VERB_BY_METHOD[action.method] == "get" and not action.upgrade and DISCOVERY_PATH.fullmatch(path):
            return (KubernetesRequest(summary="API discovery", read=True, preliminary=True),)
        return ()

    def matches(self, part: ActionPart) -> bool:
        if not isinstance(part, KubernetesRequest):
            return False
        if part.preliminary:
            return not self._denies
        if self._operations:
            return self._matches_operation(part)
        if self._denies:
            return self._deletes_namespace(part) or any(map(self._matches_denial, _generate_equivalents(part)))
        if self._needs_approval and (part.verb, part.resource, part.subresource) == ("create", "pods", "eviction"):
            deletion = replace(part, verb="delete", subresource="")
            if self._matches_exactly(deletion):
                return True
        if part.uses_spdy and self._matches_exactly(part):
            raise ActionRefusedError(
                Reason.MALFORMED,
                f"To {part.summary}, kubectl must use a WebSocket, and it has fallen back to SPDY. "
                "The rule needs upgrade: true. If the WebSocket was held, run the command again once it is approved.",
            )
        return self._matches_exactly(part)

    def _matches_operation(self, request: KubernetesRequest) -> bool:
        """Raise `BodyNeededError` if the sidecar must first compare the request with the live object."""
        target = request.group, request.resource
        names = [
            name
            for name in self._operations
            if target in OPERATION_TARGETS[name] or (name == request.subresource == "scale" and self._lists_resources)
        ]
        if not (
            names
            and request.group in self._groups
            and any(request.resource in resources for resources, _ in self._resources)
            and (request.namespace in self._namespaces or request.resource == "nodes")
            and (request.name in self._names or (self._denies and not request.name))
        ):
            return False
        name, value = request.operation
        if name in OPERATION_TARGETS:
            bounds = self._replicas if name == "scale" else None
            is_within_bounds = bounds is None or (bounds.min <= value and (bounds.max is None or value <= bounds.max))
            return name in names and is_within_bounds
        if self._denies:
            # Any other write may include the operation's change.
            return request.verb in (("delete", "deletecollection") if names == ["evict"] else ("update", "patch"))
        if request.operation == UNVERIFIED:
            raise BodyNeededError
        # A conditional scale reads the Scale first.
        return "scale" in names and (request.verb, request.subresource) == ("get", "scale") and not self._needs_approval

    def _matches_exactly(self, request: KubernetesRequest) -> bool:
        """An allow rule must list a proxy's scheme and port, as a Role must. An approver sees them on the card."""
        name = (request.proxy_address or request.name) in self._names or (
            self._needs_approval and request.name in self._names
        )
        return (
            request.verb in self._verbs
            and request.namespace in self._namespaces
            and name
            and self._matches_resource(request)
        )

    def _matches_denial(self, request: KubernetesRequest) -> bool:
        """A collection includes the denied object, and a create has its name in the body."""
        in_all_namespaces = (
            request.verb in ("list", "watch", "deletecollection")
            and not request.namespace
            and request.resource not in ("namespaces", "nodes")
        )
        return (
            (request.verb in self._verbs or request.subresource in self._connects)
            and (request.namespace in self._namespaces or in_all_namespaces)
            and (not request.name or request.name in (self._proxied_names if request.proxy_address else self._names))
            and self._matches_resource(request)
        )

    def _matches_resource(self, request: KubernetesRequest) -> bool:
        return request.group in self._groups and any(
            request.resource in resources and request.subresource in subresources
            for resources, subresources in self._resources
        )

    def _deletes_namespace(self, request: KubernetesRequest) -> bool:
        """Deleting a namespace deletes every object in it."""
        return (
            (request.verb, request.group, request.resource) == ("delete", "", "namespaces")
            and "delete" in self._verbs
            and self._is_namespaced
            and request.name in self._namespaces
            and any("" in subresources for _, subresources in self._resources)
        )


def _format_refusal(action: HttpAction, refusal: ActionRefusedError, problem: bytes) -> RefusalResponse | None:
    if b" kubernetes/" not in action.headers.get(b"user-agent", b""):
        return None
    # kubectl takes any 2xx for the object that it asked for.
    status = HTTPStatus.PRECONDITION_REQUIRED.value if refusal.reason.status < 400 else refusal.reason.status
    failure = {
        "kind": "Status",
        "apiVersion": "v1",
        "status": "Failure",
        "code": status,
        "message": format_refusal_message(refusal),
        "reason": HTTPStatus(status).phrase.replace(" ", ""),
    }
    return RefusalResponse(status, b"application/json", msgspec.json.encode(failure))


KIND = MatcherKind[KubernetesSpec](
    name="kubernetes",
    get_spec=lambda rule: rule.kubernetes,
    build=KubernetesMatcher,
    default_methods=frozenset(VERB_BY_METHOD),
    default_paths=None,
    cel_variables=dict.fromkeys(("verb", "group", "resource", "subresource", "namespace", "name"), "string"),
    guard_document=None,
    streams=False,
    supports_upgrade=True,
    reads_query=True,
    checks_variants=False,
    has_tool_results=False,
    format_refusal=_format_refusal,
    generate_examples=generate_examples,
)
