"""Completes a rollback whose template was read through a rule that redacts inline secrets.

kubectl reads a revision and sends its template back. Without the redacted values, that would roll out pods with empty
passwords. So the sidecar finds the revision that the request is a redacted copy of, and sends the stored template.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import msgspec

from outgate.protocols.http.matchers.kubernetes_operations import (
    NO_OPERATION,
    Operation,
    get_field,
    get_revision_template,
    identify_live_operation,
)
from outgate.reasons import ActionRefusedError, Reason
from outgate.secret import Secret

_ANNOTATIONS = ("metadata", "annotations")


def restore_rollback(
    target: tuple[str, str],
    patch: Any,
    states: tuple[Any, Any],
    revisions: Sequence[Any],
    redact: Callable[[Any], None],
) -> tuple[Operation, Secret | None]:
    """Return the rollback that `patch` is, and the body to send for it.

    `states` are the live object and the result of a dry run of `patch`. `redact` removes a document's secrets in place.
    """

    def copy_redacted(document: Any) -> Any:
        redact(document := deepcopy(document))
        return document

    live, result = states
    matches = [
        (operation, _copy_template(revision))
        for revision in revisions
        if (operation := identify_live_operation(target, live, result, [copy_redacted(revision)])).name == "rollback"
    ]
    if not matches:
        return NO_OPERATION, None
    operation, template = matches[0]
    if any(other_template != template for _, other_template in matches):
        numbers = ", ".join(str(number) for (_, number), _ in matches)
        detail = f"Revisions {numbers} differ only in redacted values, so the request does not identify one of them."
        raise ActionRefusedError(Reason.AMBIGUOUS, detail)
    if isinstance(patch, list):
        visible_names = get_field(copy_redacted(live), _ANNOTATIONS) or {}
        hidden = {key: text for key, text in (get_field(live, _ANNOTATIONS) or {}).items() if key not in visible_names}
        annotations = hidden | (get_field(result, _ANNOTATIONS) or {})
        patch = [
            *patch,
            {"op": "replace", "path": "/spec/template", "value": template},
            {"op": "add", "path": "/metadata/annotations", "value": annotations},
        ]
    elif get_field(patch, ("spec", "template", "$patch")) == "replace":
        patch = patch | {"spec": patch["spec"] | {"template": template | {"$patch": "replace"}}}
    else:
        return NO_OPERATION, None
    return operation, Secret(msgspec.json.encode(patch))


def _copy_template(revision: Any) -> Any:
    """Return the template of `revision` without what its controller added."""
    template = deepcopy(get_revision_template(revision))
    template.pop("$patch", None)
    (get_field(template, ("metadata", "labels")) or {}).pop("pod-template-hash", None)
    return template
