"""Evaluates the parameters in the part of a body that is streamed after the decision.

`decide` sees only the start of a large upload, and a multipart form can put `_method` after a file of any size. So
each chunk is scanned before it is sent. When one holds a parameter that a rule reads, the request is decided again
with that parameter. On a denial the chunk is withheld, so the server never has a complete request.
"""

from msgspec.structs import replace

from outgate.action import Action
from outgate.containment.signal_scan import UploadScanner, create_upload_scanner
from outgate.decide import decide
from outgate.model.base import Effect
from outgate.policy.policy import Policy
from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.matchers.parameters import ParameterScanner, has_parameters
from outgate.protocols.http.rule import CompiledHttpRule
from outgate.protocols.http.variants import is_method_parameter
from outgate.state import State


class _ParameterMonitor:
    def __init__(self, policy: Policy, state: State, action: HttpAction) -> None:
        self._policy, self._state, self._action = policy, state, action
        self._conditions = [
            condition
            for rule in policy.get_rules(action.destination)
            if isinstance(rule, CompiledHttpRule)
            for condition in rule.conditions
        ]
        self._scanner = ParameterScanner(action, self._is_watched)
        self._remaining_bytes = action.get_declared_bytes()

    def _is_watched(self, name: str, in_json: bool) -> bool:
        return is_method_parameter(name, in_json) or any(
            condition.reads_query_parameter(name, in_json) for condition in self._conditions
        )

    def check_chunk(self, chunk: bytes, now: float) -> None:
        parameters = self._scanner.parameters
        previous_count = len(parameters)
        self._remaining_bytes -= len(chunk)
        self._scanner.feed(chunk, may_end=self._remaining_bytes <= 0)
        if len(parameters) > previous_count:
            action = replace(self._action, streamed_parameters=tuple(parameters))
            decision = decide(self._policy, self._state, action, now)
            if decision.effect is Effect.DENY:
                raise decision.to_error()


class UploadMonitor:
    """The checks of a streamed body: its parameters, and the `secrets` signal."""

    def __init__(self, policy: Policy, state: State, action: HttpAction) -> None:
        # The action has already been charged.
        self._policy, self._state, self._action = policy, replace(state, spent={}, others_spent={}), action
        self._parameters = _ParameterMonitor(policy, self._state, action) if has_parameters(action) else None
        self._scanner: UploadScanner | None = None
        self._has_started = False

    def check_chunk(self, chunk: bytes, now: float) -> None:
        """Check the next chunk, from the body's first byte on. Raise `ActionRefusedError` if it must not be sent."""
        if not self._has_started:
            decision = decide(self._policy, self._state, self._action, now)
            self._scanner = create_upload_scanner(self._policy, self._state, self._action, decision)
            self._has_started = True
        if self._parameters:
            self._parameters.check_chunk(chunk, now)
        if self._scanner:
            self._scanner.check_chunk(chunk)


def create_upload_monitor(policy: Policy, state: State, action: Action) -> UploadMonitor | None:
    """Return a monitor, or None if `decide` saw the complete body. Raise `ActionRefusedError`."""
    return UploadMonitor(policy, state, action) if isinstance(action, HttpAction) and not action.complete else None
