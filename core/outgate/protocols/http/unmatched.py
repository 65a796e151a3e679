"""Decisions for a request that matches no rule, in audit mode or under `defaultEffect`, and a rule to permit it."""

import json
import re

from outgate.action import BodyNeededError
from outgate.headline import Evidence
from outgate.model.base import Class, Effect
from outgate.policy.decision import Decision
from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.facts import awaits_body
from outgate.protocols.http.variants import get_request_variants
from outgate.reasons import ActionRefusedError, Reason

# The agent chooses the path, so one that could be read as a pattern is not suggested.
_LITERAL_PATH = re.compile(r"(?:/[\w~-][\w.~-]*+)*+/?", re.ASCII)


def decide_audited_request(action: HttpAction) -> Decision:
    """A GET that overrides its method is a write, or it would avoid a ceiling's `approvalAbove`."""
    if awaits_body(action):
        raise BodyNeededError
    try:
        is_overridden = any(method not in ("GET", "HEAD") for method, _ in get_request_variants(action))
    except ActionRefusedError:
        is_overridden = True
    return Decision(Effect.ALLOW, Reason.AUDIT_MODE, None, Class.WRITE if is_overridden else action.get_default_class())


def decide_unmatched_request(action: HttpAction) -> Decision:
    """Nothing states what the request does, so anything but a plain read gets the highest class."""
    methods = {method for method, _ in get_request_variants(action)}
    is_read = methods <= {"GET", "HEAD"} and not (action.upgrade or action.body or action.get_declared_bytes())
    if is_read and not action.complete:
        raise BodyNeededError
    detail = f"No rule permits this request to {action.destination}, so it needs a person's approval."
    return Decision(
        Effect.APPROVE, Reason.NO_RULE_NEEDS_APPROVAL, None, Class.READ if is_read else Class.DESTRUCTIVE, detail
    )


def suggest_rule(action: HttpAction, class_: Class | None) -> Evidence:
    destination, path = action.destination, action.target.partition("?")[0]
    name = re.sub(r"[^a-z0-9]+", "-", destination.host)[:40].strip("-")
    fields: dict[str, object] = {
        "name": f"{'read' if class_ is Class.READ else 'write'}-{name}",
        "hosts": [destination.authority if destination.scheme == "https" else str(destination)],
    }
    if class_ is not Class.READ:
        fields["methods"] = [action.method]
        fields |= {"paths": [path]} if _LITERAL_PATH.fullmatch(path) else {}
        fields |= {"upgrade": True} if action.upgrade else {}
        fields |= {"class": class_, "effect": Effect.APPROVE}
    lines = "\n  ".join(f"{key}: {json.dumps(value)}" for key, value in fields.items())
    return Evidence("Rule to add under spec.http", f"- {lines}")
