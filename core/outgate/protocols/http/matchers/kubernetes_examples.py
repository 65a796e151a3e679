"""Generates requests that a `kubernetes` block matches, for drills and examples."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from typing import Any, cast

import msgspec

from outgate.model.http import KubernetesSpec
from outgate.protocols.http.matchers import (
    ExampleRequest,
    FillPattern,
)
from outgate.protocols.http.matchers.kubernetes_operations import (
    OPERATION_TARGETS,
    RESTARTED_AT,
)
from outgate.protocols.http.matchers.kubernetes_requests import (
    READ_VERBS,
    VERB_BY_METHOD,
)


def _generate_operation_examples(
    operations: Sequence[str], replicas: int, namespace: str, name: str
) -> Iterator[ExampleRequest]:
    """A rollback has no example, because it depends on a live object."""
    patches = {
        "restart": reduce(lambda value, key: {key: value}, reversed(RESTARTED_AT), cast(Any, "2000-01-01T00:00:00Z")),
        "scale": {"spec": {"replicas": replicas}},
        "cordon": {"spec": {"unschedulable": True}},
    }
    for operation in operations:
        for group, resource in sorted(OPERATION_TARGETS[operation]):
            scope = "" if resource == "nodes" else f"/namespaces/{namespace}"
            path = f"{f'/apis/{group}' if group else '/api'}/v1{scope}/{resource}/{name}"
            if operation == "evict":
                yield ExampleRequest("POST", f"{path}/eviction", None)
            elif operation in patches:
                body = msgspec.json.encode(patches[operation])
                yield ExampleRequest("PATCH", path, body, "application/merge-patch+json")


def generate_examples(
    spec: KubernetesSpec, arguments: dict[str, Any], fill_pattern: FillPattern
) -> Iterator[ExampleRequest]:
    methods = {verb: method for method, verb in VERB_BY_METHOD.items() if verb not in READ_VERBS}
    methods |= {"deletecollection": "DELETE", "*": "DELETE"}
    namespace, name = (fill_pattern((patterns or ("*",))[0]) for patterns in (spec.namespaces, spec.names))
    if spec.operations:
        yield from _generate_operation_examples(
            spec.operations, spec.replicas.min if spec.replicas else 1, namespace, name
        )
        return
    for verb, group, pattern in product(spec.verbs or ("get",), spec.api_groups or ("",), spec.resources or ("pods",)):
        resource, slash, subresource = fill_pattern(pattern).partition("/")
        names_object = subresource or verb not in ("list", "create", "deletecollection")
        suffix = f"/{name}{slash}{subresource}" if names_object else ""
        root = f"/apis/{fill_pattern(group)}/v1" if group else "/api/v1"
        yield ExampleRequest(methods.get(verb, "GET"), f"{root}/namespaces/{namespace}/{resource}{suffix}", None)
