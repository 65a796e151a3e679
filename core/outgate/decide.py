"""`decide`, the only function that evaluates an action against a policy.

Servers disagree on how to parse a request: one resolves `/a/../b` and another does not. So an action has one or more
*variants*, each a possible interpretation. Every variant is evaluated, and the action is refused as `ambiguous` unless
all get the same decision. Containment then runs, and can only make that decision stricter.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from outgate.action import Action, ActionPart, BodyNeededError
from outgate.containment.evaluation import apply_containment
from outgate.containment.tasks import MISSING_TASK_DETAIL, apply_task_token, is_taskless
from outgate.model.base import Class, Effect, parse_duration
from outgate.model.ceiling import CEILING_KIND
from outgate.policy.addresses import check_host
from outgate.policy.audit_mode import get_relayed_table
from outgate.policy.ceiling_hosts import check_allowed_host
from outgate.policy.decision import Decision
from outgate.policy.policy import Policy, RuleTable
from outgate.policy.rules import UNTRUSTED, Rule, Stage
from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.unmatched import decide_audited_request, decide_unmatched_request
from outgate.reasons import ActionRefusedError, Reason
from outgate.state import State

_BODY_NEEDED_DETAIL = "The rule evaluates the request's body, which has not been read."
_STRICTNESS = {Effect.ALLOW: 0, Effect.APPROVE: 1, Effect.DENY: 2}


def decide(policy: Policy, state: State, action: Action, now: float) -> Decision:
    """Return the decision for `action`. `now` is on the monotonic clock that the state's leases use."""
    if denial := get_session_denial(policy, state, now):
        return denial
    action = action.with_parse_cache()
    table = policy.get_table(action.destination)
    token_state = None
    try:
        if (token := action.token) or policy.containment.uses_task_tokens:
            state = token_state = apply_task_token(policy.spec, state, token, now + state.epoch)
        variants = table.rules[0].get_variants(action) if table.rules else (None,)
        if is_lookup := isinstance(action, HttpAction) and bool(action.lookup_rule):
            decision, variants = _decide_lookup(table, action), (None,)
        elif table.rules and (stages := table.rules[0].split_stages(action, variants[0])):
            decision = _evaluate_pipeline(policy, table, state, stages) or _evaluate_as_script(
                policy, table, state, action, variants[0]
            )
        else:
            decision = _evaluate_variant(policy, table, state, action, variants[0])
        if token_state is not None and not token and decision.reason is not Reason.BODY_NEEDED:
            needs_task = decision.effect is Effect.DENY or not is_taskless(policy, decision)
            if needs_task and policy.spec.session.task == "required":
                return _create_denial(Reason.TASK_INVALID, MISSING_TASK_DETAIL)
            if not needs_task and decision.class_ is Class.READ:
                state = replace(state, labels=frozenset())
        if decision.effect is Effect.DENY:
            return decision
        for variant in variants[1:]:
            variant_decision = _evaluate_variant(policy, table, state, action, variant)
            if variant_decision.reason is Reason.BODY_NEEDED:
                return variant_decision
            if variant_decision != decision:
                return _create_denial(
                    Reason.AMBIGUOUS,
                    f"{_describe_ambiguity(action)} {variant_decision.detail}".strip(),
                    variant_decision.rule,
                )
        check_host(policy, decision.rule, action.destination)
        if policy.host_allowlists and (forwarded_host := action.get_forwarded_host()):
            check_allowed_host(policy, forwarded_host)
    except ActionRefusedError as refusal:
        return _create_denial(refusal.reason, refusal.detail, policy.rules_by_name.get(refusal.rule or ""))
    try:
        decision = apply_containment(policy, state, action, decision, now + state.epoch)
    except BodyNeededError:
        return _create_denial(Reason.BODY_NEEDED, _BODY_NEEDED_DETAIL, decision.rule)
    except ActionRefusedError as refusal:
        return _create_denial(
            refusal.reason, refusal.detail, policy.rules_by_name.get(refusal.rule or "", decision.rule)
        )
    if is_lookup and not decision.signals:
        # A lookup persists nothing, and produces the card of the write that a flow holds.
        decision = replace(decision, effect=Effect.ALLOW, reason=Reason.RULE_ALLOWS, detail="", flows=())
    if token_state is not None:
        decision = replace(decision, token_state=token_state)
    if not state.admitted and policy.spec.session.approval == "required":
        detail = "A person must admit this session before its first action."
        return replace(decision, effect=Effect.APPROVE, reason=Reason.SESSION_NEEDS_APPROVAL, detail=detail)
    return decision


def get_session_denial(policy: Policy, state: State, now: float) -> Decision | None:
    """Return the denial that applies to every action of the session at `now`, or None."""
    if state.revoked:
        return _create_denial(Reason.REVOKED, "This session was revoked. It can take no further action.")
    if state.locked or policy.spec.locked:
        cause = "is locked"
        if policy.spec.stopped_by:
            cause = f'exceeds the {CEILING_KIND} "{policy.spec.stopped_by[0]}" (its status says how)'
        return _create_denial(Reason.LOCKED, f"The policy {cause}, so every action is denied.")
    age = now + state.epoch - state.started
    if age >= policy.containment.lifetime_seconds:
        return _create_denial(Reason.SESSION_EXPIRED, f"The session expired after {policy.spec.session.expires_after}.")
    if state.task.expires_after and age >= parse_duration(state.task.expires_after):
        return _create_denial(Reason.TASK_EXPIRED, f"The task expired after {state.task.expires_after}.")
    if now >= state.policy_lease or now >= state.session_lease:
        lease_issuer = "operator" if now >= state.policy_lease else "review service"
        return _create_denial(
            Reason.LEASE_LAPSED, f"The sidecar has no lease from the {lease_issuer}. Try again later."
        )
    return None


def _describe_ambiguity(action: Action) -> str:
    if action.protocol == "http":
        subject, causes = "request", "dot segments, encoded slashes, letter case, a final slash or a method override"
    else:
        subject, causes = "action", "another spelling of a command, a path or a repository"
    return (
        f"Servers could read this {subject} in more than one way ({causes}), and the variants get different decisions."
    )


def _create_denial(reason: Reason, detail: str, rule: Rule | None = None) -> Decision:
    return Decision(Effect.DENY, reason, rule, None, detail)


def _decide_lookup(table: RuleTable, action: Action) -> Decision:
    """The rule of a Kubernetes write also permits the sidecar's own reads and dry runs that evaluate it."""
    assert isinstance(action, HttpAction)
    rule = next((rule for rule in table.permitting_rules if rule.name == action.lookup_rule), None)
    if rule is None:
        return _create_denial(Reason.POLICY_CHANGED, f'Rule "{action.lookup_rule}" no longer permits this host.')
    summary = f"the sidecar's {'read' if action.method == 'GET' else 'dry run'}"
    return Decision(
        Effect.ALLOW, Reason.RULE_ALLOWS, rule, Class.READ, parts=(ActionPart(summary=summary, preliminary=True),)
    )


def _evaluate_variant(policy: Policy, table: RuleTable, state: State, action: Action, variant: object) -> Decision:
    """Return the rules' decision for one variant. No rule after the first unconditional match is evaluated."""
    matching_rules: list[Rule] = []
    bypassed_rules: list[Rule] = []
    for rule in table.get_candidates(variant):
        if rule.matches_target(action, variant, state):
            inspects = rule.inspects_content
            if not inspects and not matching_rules and not bypassed_rules:
                return policy.decision_cache.get(rule) or policy.decision_cache.setdefault(
                    rule, decide_by_rule(rule, None)
                )
            matching_rules.append(rule)
            if not inspects:
                break
        elif rule.restricts and rule.matches_target_variant(action, variant, state):
            bypassed_rules.append(rule)

    parts_by_type: dict[type[ActionPart], Sequence[ActionPart]] = {}
    decisions = []
    current_rule = None
    try:
        for current_rule in matching_rules:
            if rule_parts := current_rule.parse_parts(action, variant):
                parts_by_type[type(rule_parts[0])] = rule_parts
        all_parts = [part for rule_parts in parts_by_type.values() for part in rule_parts]
        for part in all_parts or (None,):
            part_bypassed_rules = bypassed_rules
            for current_rule in matching_rules:
                if current_rule.matches_part(action, variant, part, state):
                    decision = decide_by_rule(current_rule, part)
                    if part and part.follow_up and not part.read and current_rule.is_typed:
                        rules = [
                            rule
                            for rule in matching_rules
                            if rule.is_typed and rule.matches_part(action, variant, part, state)
                        ]
                        decision = _decide_follow_up(policy, rules, part)
                    break
                if current_rule.effect is Effect.APPROVE and current_rule.matches_part_variant(
                    action, variant, part, state
                ):
                    part_bypassed_rules = [*part_bypassed_rules, current_rule]
            else:
                decision = _decide_unmatched(policy, table, state, action, variant, part)
            if decision.effect is Effect.DENY:
                return replace(decision, parts=all_parts)
            for bypassed_rule in part_bypassed_rules:
                if _is_stricter(bypassed_rule, decision, part):
                    return _create_denial(
                        Reason.AMBIGUOUS,
                        f'{_describe_ambiguity(action)} Rule "{bypassed_rule.name}" may apply.',
                        bypassed_rule,
                    )
            decisions.append(decision)
    except BodyNeededError:
        return _create_denial(Reason.BODY_NEEDED, _BODY_NEEDED_DETAIL, current_rule)
    except ActionRefusedError as refusal:
        return _create_denial(refusal.reason, refusal.detail, current_rule)
    if not all_parts:
        return decisions[0]
    part_decisions = [replace(decision, parts=(part,)) for decision, part in zip(decisions, all_parts, strict=True)]
    return replace(_combine_decisions(policy, decisions), parts=all_parts, part_decisions=part_decisions)


def _evaluate_pipeline(policy: Policy, table: RuleTable, state: State, stages: Sequence[Stage]) -> Decision | None:
    """Return the strictest decision of `stages`, or None if their rules cannot apply to one command together."""
    decisions = []
    for stage in stages:
        decision = _evaluate_variant(policy, table, state, stage.action, stage.variant)
        if decision.effect is Effect.DENY:
            return decision
        decisions.append(replace(decision, parts=(ActionPart(summary=stage.summary),)))
    class_ = max(decisions, key=_get_class_rank).class_
    # The response gets the labels of one rule, which must therefore have them all.
    strictest = max(
        decisions,
        key=lambda candidate: (_STRICTNESS[candidate.effect], _get_class_rank(candidate), len(candidate.labels)),
    )
    for decision in decisions:
        rule = decision.rule
        if rule is None or strictest.rule is None:
            continue
        # A pipe would carry labelled data to a write before any flow has seen the labels.
        pipes_labels = class_ is not Class.READ and (rule.labels | strictest.labels) - {UNTRUSTED}
        if (
            rule.connection_key != strictest.rule.connection_key
            or policy.containment.by_rule[rule].store != policy.containment.by_rule[strictest.rule].store
            or not rule.labels <= strictest.labels
            or (pipes_labels and rule is not strictest.rule)
        ):
            return None
    parts = [decision.parts[0] for decision in decisions]
    return replace(strictest, class_=class_, parts=parts, part_decisions=decisions)


def _evaluate_as_script(policy: Policy, table: RuleTable, state: State, action: Action, variant: object) -> Decision:
    """Return the decision of a rule that permits the complete text of a pipeline, as `anyCommand` does."""
    decision = _evaluate_variant(policy, table, state, action, variant)
    if decision.reason is Reason.NO_RULE:
        detail = "The commands fall under rules with different credentials, labels or stores. Send them separately."
        return _create_denial(Reason.AMBIGUOUS, detail)
    return decision


def _decide_follow_up(policy: Policy, rules: list[Rule], part: ActionPart) -> Decision:
    """Return the strictest effect and class of `rules`, since a follow-up of an unknown call could reach any."""
    containment_by_rule = policy.containment.by_rule
    part_decisions = [decide_by_rule(rule, part) for rule in rules]
    strictest = max(
        part_decisions,
        key=lambda candidate: (
            _STRICTNESS[candidate.effect],
            bool(containment_by_rule[candidate.rule].guard),
            _get_class_rank(candidate),
        ),
    )
    return replace(strictest, class_=max(part_decisions, key=_get_class_rank).class_)


def _is_stricter(rule: Rule, decision: Decision, part: ActionPart | None) -> bool:
    """Whether `rule` has a stricter effect, a higher class or more labels than `decision`."""
    rule_decision = decide_by_rule(rule, part)
    labels = decision.rule.labels if decision.rule else frozenset()
    return (
        _STRICTNESS[rule_decision.effect] > _STRICTNESS[decision.effect]
        or _get_class_rank(rule_decision) > _get_class_rank(decision)
        or not rule.labels <= labels | {UNTRUSTED}
    )


def _get_class_rank(decision: Decision) -> int:
    return decision.class_.rank if decision.class_ else 0


def decide_by_rule(rule: Rule, part: ActionPart | None) -> Decision:
    """Return the decision of a matching rule, before containment is applied."""
    if rule.denies:
        subject = part.summary if part else "this action"
        return _create_denial(Reason.RULE_DENIES, f'Rule "{rule.name}" denies {subject}.', rule)
    if part and not rule.is_typed:
        part = None
    class_ = Class.READ if part and (part.read or part.preliminary) else rule.class_
    if rule.effect is Effect.APPROVE and not (part and (part.preliminary or part.is_poll)):
        detail = f'Rule "{rule.name}" needs a person\'s approval.'
        return Decision(Effect.APPROVE, Reason.RULE_NEEDS_APPROVAL, rule, class_, detail)
    if rule.credential is not None and rule.credential.approval == "everyUse":
        detail = f'Each use of the credential "{rule.credential.name}" needs a person\'s approval.'
        return Decision(Effect.APPROVE, Reason.CREDENTIAL_NEEDS_APPROVAL, rule, class_, detail)
    return Decision(Effect.ALLOW, Reason.RULE_ALLOWS, rule, class_)


def _combine_decisions(policy: Policy, decisions: list[Decision]) -> Decision:
    """Return the strictest of the parts' decisions. One request has one credential, so their rules must agree on it."""
    decision = max(decisions, key=lambda candidate: (_STRICTNESS[candidate.effect], _get_class_rank(candidate)))
    if len(decisions) == 1:
        return decision
    by_rule = policy.containment.by_rule
    rules = [decision.rule for decision in decisions]
    if len({(rule.credential, rule.labels, by_rule[rule].store) if rule else None for rule in rules}) > 1:
        detail = (
            "Parts of this request fall under rules with different credentials, labels or stores. Send them separately."
        )
        return _create_denial(Reason.AMBIGUOUS, detail, decision.rule)
    return replace(decision, class_=max(decisions, key=_get_class_rank).class_)


def _decide_unmatched(
    policy: Policy, table: RuleTable, state: State, action: Action, variant: object, part: ActionPart | None
) -> Decision:
    if policy.spec.mode == "audit":
        if isinstance(action, HttpAction):
            return decide_audited_request(action)
        if relayed_table := get_relayed_table(policy, action.destination):
            if relayed_table.deny_all_rules:
                return decide_by_rule(relayed_table.deny_all_rules[0], None)
            return Decision(Effect.ALLOW, Reason.AUDIT_MODE, None, action.get_default_class())
    if policy.spec.default_effect == "approve" and isinstance(action, HttpAction):
        return decide_unmatched_request(action)
    rules = [rule for rule in table.get_candidates(variant) if not rule.denies] or table.permitting_rules[:3]
    # A rule that matches the target is the closest match, so its mismatch is the most informative.
    closest = [rule for rule in rules if rule.matches_target(action, variant, state)] or rules
    mismatches = [f'Rule "{rule.name}" {rule.describe_mismatch(action, variant, part, state)}.' for rule in closest[:3]]
    mismatches += dict.fromkeys(rule.hint for rule in closest[:3] if rule.hint)
    detail = " ".join(
        [f"No rule permits {action.format_summary()[:512]}.", *(mismatches or _describe_similar_hosts(policy, action))]
    )
    return _create_denial(Reason.NO_RULE, detail)


def _describe_similar_hosts(policy: Policy, action: Action) -> list[str]:
    target = action.destination
    for pattern in policy.find_host_patterns(target):
        for rule in policy.get_table_for_pattern(pattern).permitting_rules[:1]:
            if pattern.host == f"*.{target.host}":
                return [f'Rule "{rule.name}" has {pattern.host}, which leaves out {target.host} itself.']
            if pattern.port:
                covered_destination = target._replace(scheme=pattern.scheme, port=pattern.port)
                return [f'Rule "{rule.name}" covers {covered_destination}, which has another port or scheme.']
    return []
