"""Which held actions an approver may cover with a grant, and which later actions that grant covers.

A card carries an offer, whose key is a digest of everything that must stay the same. Review keeps the grant, and
approves a later card by itself if it has the same key and the same task or session. The sidecar therefore treats a
granted action like any approved one, and no pod can count uses or miss a withdrawal.
"""

import hashlib

import msgspec

from outgate.action import Action
from outgate.card import GrantOffer
from outgate.model.base import Class, parse_duration
from outgate.model.ceiling import CEILING_PREFIX
from outgate.policy.decision import Decision
from outgate.reasons import Reason
from outgate.state import State

MAX_HOST_GRANT_USES = 10_000
"""Limit: Reads that one approval of a host without a rule covers. Beyond it, a new card is created."""
HOST_GRANT_SECONDS = 86400
"""Limit: Lifetime of the approval of a host without a rule. Beyond it, a new card is created."""


def create_grant_offer(state: State, generation: int, action: Action, decision: Decision) -> GrantOffer | None:
    """Return None if only a person may approve this action. `generation` is the policy's."""
    rule = decision.rule
    if (
        decision.signals
        or decision.reason in (Reason.SESSION_NEEDS_APPROVAL, Reason.BUDGET_NEEDS_APPROVAL)
        or any(flow.startswith(CEILING_PREFIX) for flow in decision.flows)
        # One use would otherwise cover a whole batch.
        or len(decision.parts) > 1
    ):
        return None
    # The approved action's own response adds its rule's labels, which must not end the grant that it began.
    labels = sorted((decision.token_state or state).labels | decision.labels)

    def compute_key(*fields: object) -> str:
        return hashlib.sha256(ascii([generation, labels, decision.class_, *fields]).encode()).hexdigest()

    if rule is None:
        if decision.class_ is not Class.READ or decision.flows:
            return None
        subject = f"reads of {action.destination}"
        return GrantOffer(compute_key(subject), subject, MAX_HOST_GRANT_USES, HOST_GRANT_SECONDS, is_default=True)
    if rule.approval_grant is None or (rule.credential and rule.credential.approval == "everyUse"):
        return None
    key = compute_key(
        rule.name,
        msgspec.json.encode(rule.credential),
        action.format_full_target(),
        rule.get_variants(action) if action.protocol == "http" else None,
        [part.summary for part in decision.parts],
        sorted((value.field, value.value) for value in decision.guarded_values),
    )
    subject = f'actions of rule "{rule.name}" with this target' + " and these guarded values" * bool(
        decision.guarded_values
    )
    return GrantOffer(key, subject, rule.approval_grant.max_uses, parse_duration(rule.approval_grant.ttl))
