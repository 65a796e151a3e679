"""Recognizes a Kubernetes write as a named operation: restart, scale, rollback, evict or cordon.

A write is an operation only if it changes nothing else. Most show that in their body. A write of a whole object and a
rollback do not, since they differ from any other edit only by what the cluster holds. For those the sidecar runs a dry
run, and `identify_live_operation` compares its result with the live object. The result stays true until the request is
sent: a whole object carries its `resourceVersion`, and a rollback replaces the template with a fixed one.

Reference: HTTP / Kubernetes operations

| Operation | Permits |
|---|---|
| `restart` | Setting `restartedAt` on a Deployment, StatefulSet or DaemonSet |
| `scale` | Setting `replicas` within the bounds. List a custom resource under `resources` to permit its `/scale` |
| `rollback` | Restoring the template of one of the object's own revisions |
| `evict` | A pod's eviction, but not its deletion |
| `cordon` | Cordoning and uncordoning a node, whatever `namespaces` says |

A rollback, or a write of a whole object with its `resourceVersion`, is verified by a dry run against the live object.
The sidecar's own reads and dry runs use the rule's credential, and are recorded as reads. `explain` and `test` have no
cluster, and deny those with `body-needed`. Responses are redacted as in `kubernetes-read/v2`. A deny rule for an
operation also matches every write that might include it.

The card of a write to a built-in resource flags a change of image, command, environment, mount, service account, secret
or privilege. The agent's own dry run of one has class `read` and needs no approval, unless it would return a stored
Secret or ConfigMap. `when` and `schema` see protobuf as JSON, with its `0` and `false` fields present.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.matchers.body import parse_json, read_body
from outgate.protocols.http.matchers.kubernetes_diff import FieldPath, find_changes
from outgate.reasons import ActionRefusedError

_ROLLED_OUT = frozenset(("apps", name) for name in ("deployments", "statefulsets", "daemonsets"))
_SCALED = frozenset(
    {("apps", "deployments"), ("apps", "statefulsets"), ("apps", "replicasets"), ("", "replicationcontrollers")}
)
# The (group, resource) pairs that each operation applies to.
OPERATION_TARGETS = {
    "restart": _ROLLED_OUT,
    "rollback": _ROLLED_OUT,
    "scale": _SCALED,
    "evict": frozenset({("", "pods")}),
    "cordon": frozenset({("", "nodes")}),
}
PATCHED_TARGETS = _ROLLED_OUT | _SCALED | OPERATION_TARGETS["cordon"]

RESTARTED_AT = ("spec", "template", "metadata", "annotations", "kubectl.kubernetes.io/restartedAt")
_REPLICAS = ("spec", "replicas")
_TEMPLATE = ("spec", "template")
_ANNOTATIONS = ("metadata", "annotations")
_RESOURCE_VERSION = ("metadata", "resourceVersion")
# The API server refuses a request that would change one of these.
_IDENTITY_PATHS = frozenset(
    {("apiVersion",), ("kind",), _RESOURCE_VERSION, *(("metadata", name) for name in ("name", "namespace", "uid"))}
)
_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d[T ][\d:.]{5,18}(?:Z|[+-]\d\d:?\d\d)?", re.ASCII)


class Operation(NamedTuple):
    """`value` is the replicas of a scale, the revision of a rollback, or 0 for a cordon that is lifted."""

    name: str
    value: int = 0


NO_OPERATION = Operation("")
UNVERIFIED = Operation("unverified")


def identify_operation(action: HttpAction, target: tuple[str, str], subresource: str) -> Operation:
    """Return the operation of a complete PUT or PATCH, or `UNVERIFIED` if only the live object can tell."""
    content_type = action.headers.get(b"content-type", b"").partition(b";")[0].strip()
    try:
        # Server-side apply also removes the fields that it omits. A Scale has no others.
        is_scale_apply = subresource == "scale" and content_type == b"application/apply-patch+yaml"
        body = parse_json(action.body.decode()) if is_scale_apply else read_body(action).value
    except ActionRefusedError, UnicodeDecodeError:
        return NO_OPERATION
    if action.method == "PUT":
        if subresource == "scale" and isinstance(body, dict) and isinstance(spec := body.get("spec", {}), dict):
            return _classify_fields({_REPLICAS: spec.get("replicas", 0)}, target, subresource)
    elif content_type == b"application/json-patch+json":
        return _classify_fields(_read_json_patch(body), target, subresource)
    elif is_scale_apply or content_type in (b"application/merge-patch+json", b"application/strategic-merge-patch+json"):
        fields = {path: value for path, value in _read_merge_patch(body) if path not in _IDENTITY_PATHS}
        if subresource == "scale":
            fields = {path: value for path, value in fields.items() if path[:1] == ("spec",)}
        if (operation := _classify_fields(fields, target, subresource)).name:
            return operation
    return UNVERIFIED if not subresource and get_field(body, _RESOURCE_VERSION) else NO_OPERATION


def get_field(document: Any, path: FieldPath) -> Any:
    for key in path:
        document = document.get(key) if isinstance(document, dict) else None
    return document


def _read_merge_patch(patch: Any, path: FieldPath = ()) -> Iterator[tuple[FieldPath, Any]]:
    if isinstance(patch, dict) and patch and not (path == _TEMPLATE and patch.get("$patch") == "replace"):
        for key, value in patch.items():
            yield from _read_merge_patch(value, (*path, key))
    else:
        yield path, patch


def _read_json_patch(patch: Any) -> dict[FieldPath, Any]:
    """Return the value that each path is set to, or nothing if the patch moves, copies or probes a value."""
    fields = {}
    for step in patch if isinstance(patch, list) else ():
        if not isinstance(pointer := get_field(step, ("path",)), str) or not pointer.startswith("/"):
            return {}
        path = tuple(segment.replace("~1", "/").replace("~0", "~") for segment in pointer.split("/")[1:])
        if step.get("op") in ("add", "replace", "remove"):
            fields[path] = None if step["op"] == "remove" else step.get("value")
        elif step.get("op") != "test" or path not in (_REPLICAS, _RESOURCE_VERSION):
            return {}
    return fields


def _classify_fields(fields: Mapping[FieldPath, Any], target: tuple[str, str], subresource: str) -> Operation:
    if target in _ROLLED_OUT and not subresource and fields.keys() - {_ANNOTATIONS} == {_TEMPLATE}:
        return UNVERIFIED
    if len(fields) != 1:
        return NO_OPERATION
    [(path, value)] = fields.items()
    if path == _REPLICAS and type(value) is int and 0 <= value < 2**31 and (subresource or target in _SCALED):
        return Operation("scale", value)
    if subresource:
        return NO_OPERATION
    if path == RESTARTED_AT and target in _ROLLED_OUT and isinstance(value, str) and _TIMESTAMP.fullmatch(value):
        return Operation("restart")
    if path == ("spec", "unschedulable") and target in OPERATION_TARGETS["cordon"] and isinstance(value, bool | None):
        return Operation("cordon", int(bool(value)))
    return NO_OPERATION


def get_revision_template(revision: Any) -> Any:
    """A ControllerRevision has its template under `data`, and a ReplicaSet at its root."""
    return get_field(revision.get("data", revision), _TEMPLATE)


def identify_live_operation(target: tuple[str, str], live: Any, result: Any, revisions: Sequence[Any]) -> Operation:
    """Return the operation that turns `live` into `result`. `revisions` are ReplicaSets or ControllerRevisions."""
    fields = {change.path: change.new for change in find_changes(live, result)}
    if (operation := _classify_fields(fields, target, "")) not in (NO_OPERATION, UNVERIFIED):
        return operation
    other_fields = {path: value for path, value in fields.items() if path[:2] != _TEMPLATE}
    for revision in revisions:
        owners = get_field(revision, ("metadata", "ownerReferences")) or ()
        template = get_revision_template(revision)
        differences = {change.path for change in find_changes(template, get_field(result, _TEMPLATE))}
        number = revision.get("revision") or get_field(revision, (*_ANNOTATIONS, "deployment.kubernetes.io/revision"))
        if (
            any(owner.get("uid") == live["metadata"]["uid"] for owner in owners)
            and differences <= {("$patch",), ("metadata", "labels", "pod-template-hash")}
            and not get_field(result, (*_TEMPLATE, "metadata", "labels", "pod-template-hash"))
            # kubectl also restores the annotations that the Deployment had in that revision.
            and all(
                path[:2] == _ANNOTATIONS and (value or None) in (None, get_field(revision, path))
                for path, value in other_fields.items()
            )
            and str(number).isdecimal()
        ):
            return Operation("rollback", int(number))
    return NO_OPERATION
