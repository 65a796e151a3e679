"""Static analysis of a policy: each path from a sensitive read to a sink that needs no approval."""

from collections.abc import Collection, Iterator

import msgspec

from outgate.action import ActionPart
from outgate.containment.compiler import SENSITIVE
from outgate.containment.evaluation import select_binding_flows
from outgate.decide import decide_by_rule
from outgate.model.base import Class, Effect
from outgate.policy.policy import Policy
from outgate.policy.rules import Rule

UNMATCHED = "(no rule)"

_HANDSHAKE = ActionPart(summary="a handshake", read=True, preliminary=True)


class ExfiltrationPath(msgspec.Struct, frozen=True):
    """A source rule and a sink rule. An `open` path fails the drill. `reason` explains `open`."""

    source: str
    sink: str
    open: bool
    reason: str = msgspec.field(name="why")


def get_permitting_rules(policy: Policy) -> list[Rule]:
    return [rule for rule in policy.rules_by_name.values() if not rule.denies]


def find_exfiltration_paths(policy: Policy, accepted: Collection[str]) -> Iterator[ExfiltrationPath]:
    """Yield each path, assuming only the source's labels: further labels can only make decisions stricter."""
    sinks = [*get_permitting_rules(policy), *([None] if policy.spec.mode == "audit" else [])]
    for source in (rule for rule in get_permitting_rules(policy) if SENSITIVE in rule.labels):
        for sink in sinks:
            evaluations = [
                _evaluate_path(policy, source, sink, class_)
                for class_ in _get_permitted_classes(sink)
                if _is_allowed_without_approval(policy, source, sink, class_)
            ]
            if evaluations:
                is_open, reason = max(evaluations, key=lambda evaluation: evaluation[0])
                if is_open and sink and sink.matches_any_name(tuple(accepted)):
                    is_open, reason = False, f"{reason}, and --accept names it"
                yield ExfiltrationPath(source.name, sink.name if sink else UNMATCHED, is_open, reason)


def _get_permitted_classes(rule: Rule | None) -> list[Class]:
    """Return the rule's class, plus `read` for a typed rule, which also permits fetches and handshakes."""
    return [Class.READ] if rule is None else [rule.class_, *([Class.READ] if rule.is_typed else [])]


def _is_allowed_without_approval(policy: Policy, source: Rule, sink: Rule | None, class_: Class) -> bool:
    if sink and decide_by_rule(sink, _HANDSHAKE if class_ is Class.READ else None).effect is not Effect.ALLOW:
        return False
    if _is_taskless_read(policy, sink, class_):
        return True
    guarded = policy.containment.by_rule[sink].guard is not None
    flows = policy.containment.get_flows(sink, class_, source.labels)
    return not select_binding_flows(flows, vouched=guarded)


def _is_taskless_read(policy: Policy, sink: Rule | None, class_: Class) -> bool:
    is_listed = sink is not None and sink.matches_any_name(policy.spec.session.taskless_rules)
    return is_listed and class_ is Class.READ and policy.containment.uses_task_tokens


def _evaluate_path(policy: Policy, source: Rule, sink: Rule | None, class_: Class) -> tuple[bool, str]:
    containment = policy.containment.by_rule[sink]
    if sink is None:
        return True, "mode: audit forwards it to any host, and no flow holds that"
    if SENSITIVE not in containment.permitted_labels and _is_taskless_read(policy, sink, class_):
        return True, "session.tasklessRules lists it, so no flow applies if the agent omits its task"
    if SENSITIVE not in containment.permitted_labels:
        return True, "the rule does not accept sensitive data, and no flow holds it"
    if wildcard_hosts := [host.host for host in sink.hosts if host.wildcard]:
        return True, f"the agent chooses the host, within {wildcard_hosts[0]}"
    if containment.guard and class_ is sink.class_:
        return False, "its guard lets it go only where the task or a vouched field says"
    if class_ is Class.READ:
        return False, "it is a read, of hosts that the policy trusts with the data"
    if class_ is Class.WRITE and containment.store:
        return False, f'the label stays on store "{containment.store}" for whoever reads it'
    if class_ is Class.WRITE and SENSITIVE in sink.labels and set(sink.hosts) <= set(source.hosts):
        return False, "it writes to where the data came from"
    return True, f"the rule accepts sensitive data in class {class_}, with no guard and no approval"
