"""Parses a request to the Kubernetes API into the attributes that its authorizer reads."""

import re

from msgspec.structs import replace

from outgate.action import Action, ActionPart, BodyNeededError
from outgate.headline import Headline
from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.matchers.body import read_body, read_query
from outgate.protocols.http.matchers.kubernetes_operations import (
    NO_OPERATION,
    OPERATION_TARGETS,
    PATCHED_TARGETS,
    Operation,
    get_field,
    identify_operation,
)
from outgate.protocols.http.matchers.kubernetes_resources import BUILT_IN_GROUPS
from outgate.protocols.http.matchers.normalization import KeySet
from outgate.reasons import ActionRefusedError, Reason

READ_VERBS = frozenset({"get", "list", "watch"})
VERB_BY_METHOD = {"GET": "get", "HEAD": "get", "POST": "create", "PUT": "update", "PATCH": "patch", "DELETE": "delete"}
# A GET of one of these runs a command or opens a connection.
CONNECT_SUBRESOURCES = frozenset({"exec", "attach", "portforward", "proxy"})
DISCOVERY_PATH = re.compile(r"/(?:api(?:/[^/]+)?|apis(?:/[^/]+){0,2}|version|openapi/v2|openapi/v3(?:/.*)?)/?")
RESOURCE_PATH = re.compile(r"/(?:api|apis/(?P<group>[^/]+))/[^/]+/(?P<rest>.+?)/?")
_PARAMETERS = KeySet(["watch", "fieldSelector"])
_DRY_RUN = KeySet(["dryRun"])
# The API server refuses a body of over 3 MiB, so no more is read to find an operation or a dry run.
_MAX_BODY_BYTES = 3 * 2**20


class KubernetesRequest(ActionPart, frozen=True, kw_only=True):
    """Discovery has no resource. `applies` marks a patch that creates the object if it is missing.

    A proxy addresses its object as `[scheme:]name[:port]`. `proxy_address` is that text, and `name` the name alone.
    """

    verb: str = "get"
    group: str = ""
    resource: str = ""
    subresource: str = ""
    namespace: str = ""
    name: str = ""
    applies: bool = False
    method: str = "GET"
    proxy_address: str = ""
    proxy_path: tuple[str, ...] = ()
    operation: Operation = NO_OPERATION
    uses_spdy: bool = False
    dry_run: bool = False

    @property
    def is_poll(self) -> bool:
        """A dry run only requests a result and persists nothing, so `effect: approve` does not hold it."""
        return self.dry_run

    @property
    def supports_dry_run(self) -> bool:
        """A connection, such as exec, ignores `dryRun`."""
        return self.group in BUILT_IN_GROUPS and self.subresource in ("", "scale", "status", "eviction")

    @property
    def has_diff(self) -> bool:
        return self.verb in ("create", "update", "patch") and self.subresource not in (
            "eviction",
            *CONNECT_SUBRESOURCES,
        )

    @property
    def is_exact_operation(self) -> bool:
        """Whether `operation` determines the whole effect. An eviction also has options, such as its grace period."""
        return self.operation.name in ("restart", "scale", "rollback", "cordon")

    def get_headline(self, action: Action) -> Headline | None:
        name, value = self.operation
        if name not in OPERATION_TARGETS:
            return Headline(f"{self.summary} at {action.destination.authority}")
        subject = f"{self.resource.removesuffix('s')} {'/'.join(filter(None, (self.namespace, self.name)))}"
        arguments = {"scale": {"replicas": value}, "rollback": {"revision": value}}.get(name, {})
        verb = "uncordon" if self.operation == ("cordon", 0) else name
        return Headline(f"{verb} {subject} at {action.destination.authority}", arguments)

    def get_traced_body(self) -> bytes | None:
        """An operation's body has only what the client generates, such as the time of a restart."""
        return self.name.encode(errors="replace") if self.is_exact_operation else None


def strip_scheme_and_port(address: str) -> str:
    fields = address.split(":")
    return fields[1] if len(fields) == 3 else fields[0]


def _parse_request(action: HttpAction, group: str, segments: list[str]) -> KubernetesRequest:
    verb, namespace = VERB_BY_METHOD[action.method], ""
    if segments[0] in ("watch", "proxy") and segments[1:]:
        prefix = segments.pop(0)
        if prefix == "proxy" or verb != "get":
            raise ActionRefusedError(
                Reason.AMBIGUOUS, f"API servers differ on what {action.method} means below /{prefix}/."
            )
        verb = prefix
    if segments[0] == "namespaces" and segments[1:]:
        namespace = segments[1]
        if segments[2:] and segments[2] not in ("status", "finalize"):
            segments = segments[2:]
    resource, name, subresource = [*segments, "", ""][:3]
    if subresource in CONNECT_SUBRESOURCES:
        verb = "create"
    elif not name and verb == "delete":
        verb = "deletecollection"
    elif not name and verb in READ_VERBS:
        query = read_query(action).get_unambiguous_values(_PARAMETERS)
        verb = "list" if verb == "get" and query.get("watch", "0").lower() in ("0", "false") else "watch"
        if name_selector := re.fullmatch(r"metadata\.name==?([\w.:-]+)", query.get("fieldSelector", "")):
            name = name_selector[1]
    summary = " ".join(
        filter(None, [verb, f"{resource}/{subresource}".rstrip("/"), name, namespace and f"in {namespace}"])
    )
    return KubernetesRequest(
        summary=summary[:400],
        read=verb in READ_VERBS and not action.upgrade,
        verb=verb,
        group=group,
        resource=resource,
        subresource=subresource,
        namespace=namespace,
        name=strip_scheme_and_port(name) if subresource == "proxy" else name,
        method=action.method,
        proxy_address=name if subresource == "proxy" else "",
        proxy_path=tuple(segments[3:]) if subresource == "proxy" else (),
        applies=verb == "patch" and b"apply-patch" in action.headers.get(b"content-type", b"").lower(),
        uses_spdy=subresource in CONNECT_SUBRESOURCES and b"x-stream-protocol-version" in action.headers,
    )


def parse_resource_request(
    action: HttpAction, path: str, *, reads_delete_options: bool = False
) -> KubernetesRequest | None:
    """Return the request, or None if `path` addresses no resource. May raise `BodyNeededError`."""
    if not (match := RESOURCE_PATH.fullmatch(path)):
        return None
    if action.method not in VERB_BY_METHOD:
        raise ActionRefusedError(Reason.AMBIGUOUS, f"{action.method[:20]} is not a verb of the Kubernetes API.")
    request = _parse_request(action, match["group"] or "", match["rest"].split("/"))
    if request.verb in READ_VERBS:
        return request
    target = request.group, request.resource
    may_be_operation = request.verb in ("update", "patch") and (
        request.subresource == "scale" or (target in PATCHED_TARGETS and request.name and not request.subresource)
    )
    if may_be_operation and action.live_operation is not None:
        request = replace(request, operation=Operation(*action.live_operation))
    elif not action.complete and (may_be_operation or (reads_delete_options and action.method == "DELETE")):
        if len(action.body) <= _MAX_BODY_BYTES:
            raise BodyNeededError
    elif may_be_operation:
        request = replace(request, operation=identify_operation(action, target, request.subresource))
    elif (request.verb, *target, request.subresource) == ("create", "", "pods", "eviction"):
        request = replace(request, operation=Operation("evict"))
    if _is_dry_run(action, request):
        return replace(request, summary=f"{request.summary} (dry run)", read=True, dry_run=True)
    return request


def _is_dry_run(action: HttpAction, request: KubernetesRequest) -> bool:
    # Even a dry run of a patch or a deletion returns the stored data.
    returns_data = request.resource in ("secrets", "configmaps") and request.verb not in ("create", "update")
    if returns_data or not request.supports_dry_run:
        return False
    try:
        # The API server ignores the query of a DELETE that has a body.
        if action.method == "DELETE" and (action.body or not action.complete):
            return action.complete and get_field(read_body(action).value, ("dryRun",)) == ["All"]
        return read_query(action).get_unambiguous_values(_DRY_RUN).get("dryRun") == "All"
    except ActionRefusedError:
        return False
