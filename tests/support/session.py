"""A simulated session, which needs no sidecar."""

import json

from msgspec.structs import replace

from outgate.authoring import actions
from outgate.authoring.simulation import Simulation
from outgate.loader.documents import load_spec
from outgate.policy.validation import convert_to_model
from outgate.task import Task


def build_request(method, url, body=None, **headers):
    """Build a request. A `body` of bytes is sent as a form, and any other value as JSON."""
    fields = {"content-type": "application/x-www-form-urlencoded"} if isinstance(body, bytes) else {}
    fields |= {name.replace("_", "-"): value for name, value in headers.items()}
    data = b"" if body is None else body if isinstance(body, bytes) else json.dumps(body).encode()
    return actions.build_request(method, url, fields.items(), data)


class SimulatedSession(Simulation):
    def __init__(self, spec, task=None, **state):
        super().__init__(load_spec(spec), convert_to_model(task or {}, Task))
        self.state = replace(self.state, **state)

    def decide_request(self, *request_arguments, **headers):
        return self.evaluate_action(build_request(*request_arguments, **headers))

    def run_request(self, *request_arguments, response=b"", **headers):
        """Return the decision's reason. An allowed action is committed, and receives `response`."""
        action = build_request(*request_arguments, **headers)
        decision = self.evaluate_action(action)
        if decision.effect == "allow":
            self.commit_action(action, decision)
            self.apply_response(action, decision, response)
        return decision.reason.value
