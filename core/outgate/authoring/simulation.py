"""A session without a sidecar: evaluates actions, and applies the effects of commits, responses and time."""

from collections.abc import Iterable
from typing import Any, cast

from msgspec.structs import replace

from outgate import event_builders, events
from outgate.action import Action
from outgate.containment import labelling
from outgate.containment.mcp_responses import McpResponseRouter, is_mcp_exchange
from outgate.containment.owners import record_statement_owners
from outgate.containment.response_history import ResponseHistory, ResponseSource
from outgate.containment.written_values import record_write
from outgate.decide import decide
from outgate.event_builders import format_target
from outgate.model.base import Class, Effect
from outgate.policy.decision import Decision
from outgate.policy.policy import Policy
from outgate.policy.rules import UNTRUSTED
from outgate.protocols.http.action import HttpAction
from outgate.protocols.ssh.action import SFTP_SESSION, SftpAction
from outgate.state import State, apply_event
from outgate.task import Task
from outgate.trace import LabelSource

_WORKLOAD = "simulation"
# The signing key of task tokens. Only a simulation trusts it.
_SEED = bytes(32)


def get_credential_name(decision: Decision) -> str | None:
    """Return the name of the credential that the action is sent with, if any."""
    rule = decision.rule
    return rule.credential.name if rule and rule.credential and decision.effect is not Effect.DENY else None


class Simulation:
    """`now` is Unix time."""

    def __init__(self, policy: Policy, task: Task | None = None, now: float = 1_000_000.0) -> None:
        self.policy = policy
        self.now = now
        self.history = ResponseHistory()
        self.state = State(task=task or Task(), memory=self.history, started=now)
        if policy.spec.inbound.all_ports:
            self.add_labels(UNTRUSTED)

    def apply_event(self, event: events.Event | events.UnrecordedEvent) -> None:
        self.state = apply_event(self.state, event)

    def admit_session(self) -> None:
        self.apply_event(events.Admitted(""))

    def add_labels(self, *labels: str) -> None:
        self.apply_event(events.Labelled(dict.fromkeys(labels, LabelSource("the start of the session"))))

    def advance_clock(self, seconds: float) -> None:
        self.now += seconds
        self.apply_event(events.ClockAdvanced(self.now, 0))

    def issue_token(self, task: Task) -> str:
        """Return a value for the Outgate-Task header. Raise `ValueError` if `task` exceeds a token's limits."""
        from outgate.containment import task_tokens

        self.apply_event(events.JobStateReceived({}, self.now, task_tokens.derive_public_key(_SEED), _WORKLOAD))
        return task_tokens.issue_token(_SEED, _WORKLOAD, task, self.now)

    def evaluate_action(self, action: Action, assumed_labels: Iterable[str] = ()) -> Decision:
        """Evaluate `action` without changing the state. `assumed_labels` apply to this decision only."""
        state = replace(self.state, labels=self.state.labels.union(assumed_labels)) if assumed_labels else self.state
        if isinstance(action, SftpAction) and SFTP_SESSION not in action.accesses:
            rule = decide(self.policy, state, SftpAction(action.destination, action.user), self.now).rule
            action = replace(action, credential=rule.credential.name if rule and rule.credential else None)
        return decide(self.policy, state, action, self.now)

    def commit_action(self, action: Action, decision: Decision) -> None:
        self.apply_event(event_builders.build_intent_event(action, decision, 1, None, None))
        record_write(self.policy, self.state, action, decision)
        record_statement_owners(self.state, action, decision)

    def _apply_labels(self, source: ResponseSource, decision: Decision) -> None:
        if event := labelling.create_label_event(
            self.state, labelling.get_label_origins(source, ""), decision.token_state
        ):
            self.apply_event(event)

    def apply_response(self, action: Action, decision: Decision, body: bytes = b"", status: int = 200) -> bytes:
        """Apply a response and return `body` after redaction. Raise `ActionRefusedError` if redaction fails."""
        source = labelling.create_source(self.policy, decision, format_target(action), self.now)
        self._apply_labels(source, decision)
        containments = labelling.get_response_containments(self.policy, decision)
        earlier_calls: bytes | None = b""
        if isinstance(action, HttpAction) and is_mcp_exchange(decision):

            def add_labels(labels: frozenset[str]) -> None:
                source.labels |= labels
                self._apply_labels(source, decision)

            router = McpResponseRouter(self.policy, action, decision, self.history.handles, source, add_labels, None)
            body = router.route_document(body)
            earlier_calls = router.earlier_calls
        if body and isinstance(action, HttpAction) and any(rule_terms.reads_response for rule_terms in containments):
            from outgate.containment.response_filter import ResponseFilter
            from outgate.containment.vouching import ResponseVoucher

            voucher = ResponseVoucher(containments, action, decision, self.state, source, earlier_calls)
            body = ResponseFilter(containments, None, voucher if 200 <= status < 300 else None).filter_document(body)
        if body and action.protocol == "postgres" and decision.rule and decision.class_ is Class.READ:
            from outgate.containment.column_values import vouch_for_json_rows

            state = decision.token_state or self.state
            vouch_for_json_rows(cast(Any, decision.rule), cast(Any, action), state, source, body)
        self.history.add_chunk(source, body)
        return body
