"""Describes to the agent, as JSON or Markdown, what the policy permits. Upstream verification fields are omitted.

Reference: HTTP / The capabilities document

| Field | Holds |
|---|---|
| `http`, `ssh`, `postgres`, `tcp` | The rules in order, with the policy's field names and explicit defaults |
| `generation`, `mode` | Which policy is in force, and whether it enforces or audits |
| `halted` | `null`, or the `reason` and `detail` that every action gets at present |
| `needsAdmission` | Whether a person must still admit the session |
| `task`, `labels` | The session's, or with the header `Outgate-Task` that task's |
| `approvals` | The `id` and `status` of open approvals, except under `perTask` isolation |
| `token` | With `Outgate-Task`, the limits in each block of that token |

A rule is shown without `upstreamCA`, `hostKeys`, `hostCAs` and `networks`, and a credential only by name. Vault's role,
mounts and paths, service accounts and approvers are never shown.
"""

from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any

import msgspec

from outgate.containment.tasks import apply_task_token
from outgate.escaping import escape_control_characters
from outgate.model.spec import Spec
from outgate.pod import INTERNAL_HOST
from outgate.policy.policy import Policy
from outgate.policy.rules import Rule
from outgate.protocols.http.rule import CompiledHttpRule
from outgate_sidecar.session.session import Session

Json = dict[str, Any]

_HIDDEN_FIELDS = frozenset({"upstreamCA", "hostKeys", "hostCAs", "networks"})

_PREFACE = f"""\
# What you may do

Your traffic goes through Outgate, which evaluates each action by the rules below. Use your usual clients.

- A rule with the effect `deny` always wins. Otherwise the first rule that matches decides.
- You hold no secrets. Where a rule has a `credential`, Outgate adds it for you.
- A refusal gives its reason. Do not try the same thing another way.
- An action that needs approval waits for a person. Say why in the header `Outgate-Justification`.
  On status 428, GET `http://{INTERNAL_HOST}/approvals/ID?wait` until it is approved, then send exactly the same
  request again. On status 202 from Outgate, it will be sent for you.
"""


def get_capabilities(session: Session, token: str = "") -> Json:
    """Return the session's status and rules. Other spec fields name Vault paths, service accounts and approvers."""
    spec, state, halt_decision = session.policy.spec, session.state, session.get_halt_decision()
    if token:
        state = apply_task_token(spec, state, token, session.get_time())
    # An approval id gives access to its deferred response, which may belong to another task.
    approvals = () if spec.session.isolation == "perTask" else state.approvals
    return {
        "generation": session.generation,
        "mode": spec.mode,
        "halted": {"reason": halt_decision.reason, "detail": halt_decision.detail} if halt_decision else None,
        "needsAdmission": spec.session.approval == "required" and not state.admitted,
        "task": msgspec.to_builtins(state.task),
        "token": [msgspec.to_builtins(task) for _, task in state.token_tasks],
        "labels": sorted(state.labels),
        "flows": msgspec.to_builtins(session.policy.containment.flows),
        "budget": msgspec.to_builtins(spec.budget),
        "spent": {
            counter_name: sum(counts.values())
            for counter_name, counts in state.spent.items()
            if "/" not in counter_name
        },
        "approvals": [{"id": approval.id, "status": approval.status} for approval in approvals],
        **_describe_rules(session.policy),
    }


def render_capabilities(session: Session, token: str = "") -> str:
    document = get_capabilities(session, token)
    rules = {protocol: document.pop(protocol) for protocol in session.policy.rules}
    unmatched = "forwarded and recorded" if document["mode"] == "audit" else "refused"
    if document["mode"] != "audit" and session.policy.spec.default_effect == "approve":
        unmatched = "held for a person's approval if it is HTTP, and otherwise refused"
    lines = [f"{_PREFACE}- What matches no rule is {unmatched}.", "", "## This session", ""]
    lines += _format_bullets({name: value for name, value in document.items() if value})
    for protocol, protocol_rules in rules.items():
        if protocol_rules:
            lines += ["", f"## {protocol.upper()} rules"]
            for rule in protocol_rules:
                lines += [
                    "",
                    f"### {rule['name']}",
                    "",
                    *_format_bullets({field: value for field, value in rule.items() if field != "name"}),
                ]
            used_fields = {field for rule in protocol_rules for field in rule} - {"name"}
            lines += ["", f"The fields of {protocol.upper()} rules:", ""]
            lines += [
                f"- {field}: `{text}`"
                for field, text in _get_field_descriptions(protocol).items()
                if field in used_fields
            ]
    return "\n".join([*lines, ""])


@lru_cache(maxsize=1)
def _describe_rules(policy: Policy) -> dict[str, list[Json]]:
    return {
        protocol: [
            _describe_rule(policy.rules_by_name[rule_spec.name], msgspec.to_builtins(rule_spec))
            for rule_spec in getattr(policy.spec, protocol)
        ]
        for protocol in policy.rules
    }


def _describe_rule(rule: Rule, rule_fields: Json) -> Json:
    """Return `rule_fields` without the hidden fields, and with explicit defaults."""
    description = {field: value for field, value in rule_fields.items() if field not in _HIDDEN_FIELDS}
    every_use = rule.credential is not None and rule.credential.approval == "everyUse"
    description["effect"] = "approve" if every_use else rule.effect
    if not rule.denies:
        description["class"] = rule.class_
    if isinstance(rule, CompiledHttpRule):
        description["methods"] = sorted(rule.methods or "*")
    return description


def _format_bullets(fields: Json) -> Iterator[str]:
    """Yield each value as JSON in a code span, with backticks escaped so that the value cannot close the span."""
    for name, value in fields.items():
        text = escape_control_characters(msgspec.json.format(msgspec.json.encode(value), indent=0).decode())
        yield "- {}: `{}`".format(name, text.replace("`", "\\u0060"))


@cache
def _get_field_descriptions(protocol: str) -> dict[str, str]:
    """Return the CRD schema's description of each field of the rules for `protocol`."""
    models = msgspec.json.schema_components([Spec], ref_template="{name}")[1]
    fields = models[models["Spec"]["properties"][protocol]["items"]["$ref"]]["properties"]
    return {name: field["description"] for name, field in fields.items() if "description" in field}
