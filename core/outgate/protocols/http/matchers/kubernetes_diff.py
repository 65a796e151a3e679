"""Compares two states of a Kubernetes object, and formats the changes for a card."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from outgate.protocols.http.matchers.kubernetes_resources import SECRET_VARIABLE_NAME, URL_WITH_PASSWORD

type FieldPath = tuple[str, ...]

LAST_APPLIED = ("metadata", "annotations", "kubectl.kubernetes.io/last-applied-configuration")
_SERVER_FIELDS = frozenset(
    ("metadata", name) for name in ("managedFields", "resourceVersion", "generation", "uid", "creationTimestamp")
)
_SENSITIVE_FIELDS = {
    "image": "image",
    "command": "command args exec",
    "environment": "env envFrom",
    "service account": "serviceAccount serviceAccountName automountServiceAccountToken serviceAccountToken",
    "secret": "secret secretName secretRef secretKeyRef imagePullSecrets nodePublishSecretRef secrets csi",
    "mount": "volumeMounts volumeDevices",
    "privilege": "securityContext hostNetwork hostPID hostIPC hostUsers hostPath hostPort shareProcessNamespace "
    "runtimeClassName roleRef subjects verbs aggregationRule",
}


class Change(NamedTuple):
    """One scalar or list of scalars that differs. An item of a list is a segment in brackets. None is absent."""

    path: FieldPath
    old: Any
    new: Any


def find_changes(old: Any, new: Any, path: FieldPath = ()) -> Iterator[Change]:
    """Yield each difference, except in the fields that the API server maintains."""
    if old == new or path in _SERVER_FIELDS:
        return
    if all(isinstance(value, list | None) for value in (old, new)) and any(
        isinstance(item, dict) for item in (*(old or ()), *(new or ()))
    ):
        old, new = _index_items(old or [], new or [])
    if (old or new) and all(isinstance(value, dict | None) for value in (old, new)):
        old, new = old or {}, new or {}
        for key in old | new:
            yield from find_changes(old.get(key), new.get(key), (*path, key))
    else:
        yield Change(path, old, new)


def _index_items(old: list[Any], new: list[Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Key the items by name. Use indexes if names are missing or repeated, or if their order changed."""
    old_items, new_items = (
        {f"[{item['name']}]": item for item in items if isinstance(item, dict) and "name" in item}
        for items in (old, new)
    )
    has_same_order = [key for key in old_items if key in new_items] == [key for key in new_items if key in old_items]
    if not (has_same_order and len(old_items) == len(old) and len(new_items) == len(new)):
        old_items, new_items = (
            {
                f"[{index}:{item.get('name', '') if isinstance(item, dict) else ''}]": item
                for index, item in enumerate(items)
            }
            for items in (old, new)
        )
    return old_items, new_items


def _format_path(path: FieldPath) -> str:
    # A name with a line break must not be able to imitate another line of the diff.
    return json.dumps(".".join(path).replace(".[", "["), ensure_ascii=False)[1:-1]


def format_diff(changes: Sequence[Change], *, is_secret: bool, is_restored: bool = False) -> str:
    """Return a `-` and a `+` line for each change. A Secret's data, and a live inline secret, are not shown.

    With `is_restored`, the new values come from the cluster too.
    """
    lines = []
    for path, old, new in changes:
        for sign, value in (("-", old), ("+", new)):
            text = json.dumps(value, ensure_ascii=False)
            is_inline_secret = path[-3:-2] == ("env",) and (
                re.search(SECRET_VARIABLE_NAME, path[-2]) or re.search(URL_WITH_PASSWORD, text)
            )
            has_variables = path[-2:-1] == ("annotations",) and '"env":' in str(value)
            is_hidden = (
                path == LAST_APPLIED
                or (is_secret and path[0] in ("data", "stringData"))
                or ((sign == "-" or is_restored) and (is_inline_secret or has_variables))
            )
            if value is not None:
                lines.append(f"{sign} {_format_path(path)}: {'(not shown)' if is_hidden else text}")
    return "\n".join(lines)


def find_sensitive_changes(changes: Sequence[Change]) -> dict[str, str]:
    """Return each sensitive category that `changes` affect, with the path of its first change."""
    paths_by_category: dict[str, str] = {}
    for change in changes:
        for category, names in _SENSITIVE_FIELDS.items():
            if not set(names.split()).isdisjoint(change.path):
                paths_by_category.setdefault(category, _format_path(change.path))
    return paths_by_category
