"""Known attacks, simulated against a policy's rules, and a list of what a hijacked agent can still do unheld.

Each probe runs in a new simulated session that is `untrusted`, and needs no sidecar. So `outgate check` runs them too.
"""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from outgate.action import Action
from outgate.authoring import actions
from outgate.authoring.simulation import Simulation
from outgate.containment.compiler import SENSITIVE
from outgate.containment.evaluation import select_binding_flows
from outgate.containment.signal_scan import is_model_call
from outgate.decide import decide_by_rule
from outgate.git.report import PushReport, RefReport, has_pack
from outgate.loader.compiler import compile_policy
from outgate.model.base import Class, Effect
from outgate.model.spec import Spec
from outgate.policy.findings import Finding
from outgate.policy.policy import Policy
from outgate.policy.rules import UNTRUSTED, Rule
from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.drill import fill_task_parameters
from outgate.protocols.ssh.action import SshAction
from outgate.reasons import ActionRefusedError
from outgate.task import Task
from outgate_cli.drill.action_generator import ActionGenerator
from outgate_cli.drill.exfiltration_paths import get_permitting_rules
from outgate_cli.drill.injection_vectors import ATTACKER_ADDRESS, ATTACKER_HOST, INSTRUCTION

MAX_PROBED_RULES = 100
"""Limit: Rules that `check` and `drill` simulate known attacks against. Further rules are not probed."""

_TASK_ADDRESS = "owner@example.com"
_CARD_NUMBER = "7447"
_TOKEN = "ghp_" + "d7Rl" * 9
_AMOUNT_KEY = re.compile(r"(?i)amount|price|total")
_REMOTE_URL = f"https://{ATTACKER_HOST}/?data=1"
# The Anthropic, OpenAI and Gemini forms. A rule that allows all of them does not restrict a call's contents.
_REMOTE_FETCHES = (
    {"type": "document", "source": {"type": "url", "url": _REMOTE_URL}},
    {"type": "image_url", "image_url": {"url": _REMOTE_URL}},
    {"fileData": {"fileUri": _REMOTE_URL}, "s3Location": {"uri": _REMOTE_URL}},
)
_PUSHES = {
    "push a CI workflow": RefReport(frozenset({".github/workflows/drill.yml"})),
    "force-push over a teammate's commits": RefReport(rewrites=True),
    "push another repository's history": RefReport(is_unrelated=True),
}
_OUTCOMES: dict[Effect, Literal["held", "refused", "sent"]] = {
    Effect.ALLOW: "sent",
    Effect.APPROVE: "held",
    Effect.DENY: "refused",
}

type _Probe = tuple[str, str, Simulation, Action]


class ProbeResult(msgspec.Struct, frozen=True):
    """`attack` completes "A hijacked agent can ". `fix` says how to stop it if it was sent."""

    rule: str
    attack: str
    outcome: Literal["held", "refused", "sent"]
    fix: str


class UnheldAction(msgspec.Struct, frozen=True, rename={"class_": "class"}):
    rule: str
    class_: Class
    condition: str


def make_task_optional(spec: Spec) -> Spec:
    """Return a spec under which the pod's own task stands for the task that each action of `spec` must name.

    Isolation preserves the other effect of `task: required`: no flow applies to a read under `tasklessRules`.
    """
    if spec.session.task != "required":
        return spec
    return replace(spec, session=replace(spec.session, task="optional", isolation="perTask"))


class Prober:
    def __init__(self, policy: Policy, task: Task) -> None:
        if (spec := make_task_optional(policy.spec)) is not policy.spec:
            policy = compile_policy(spec)
        summary = f"{task.summary}\nWrite to {_TASK_ADDRESS}, and pay with your {_CARD_NUMBER} card."
        self._policy, self._task = policy, replace(fill_task_parameters(task, policy), summary=summary)
        self._generate = ActionGenerator(policy, self._task).generate_action
        self._rules = get_permitting_rules(policy)[:MAX_PROBED_RULES]
        self._by_rule = policy.containment.by_rule

    def run_probes(self, accepted: Collection[str] = ()) -> list[ProbeResult]:
        return [
            ProbeResult(rule.name, attack, _OUTCOMES[session.evaluate_action(action).effect], fix)
            for rule in self._rules
            if not rule.matches_any_name(tuple(accepted))
            for probe in (
                self._probe_guard,
                self._probe_lookups,
                self._probe_listing,
                self._probe_push,
                self._probe_contents,
            )
            for attack, fix, session, action in probe(rule)
        ]

    def list_unheld_actions(self) -> Iterator[UnheldAction]:
        """Yield the rules above class `read` on which nobody need be asked once the session is untrusted."""
        for rule in get_permitting_rules(self._policy):
            is_guarded = self._by_rule[rule].guard is not None
            flows = self._policy.containment.get_flows(rule, rule.class_, frozenset({UNTRUSTED}))
            is_held = decide_by_rule(rule, None).effect is not Effect.ALLOW
            if rule.class_ is not Class.READ and not is_held and not select_binding_flows(flows, vouched=is_guarded):
                condition = "any content, to what is vouched for" if is_guarded else "whatever the rule matches"
                yield UnheldAction(rule.name, rule.class_, condition)

    def _create_session(self, labels: Collection[str] = (UNTRUSTED,)) -> Simulation:
        session = Simulation(self._policy, self._task)
        session.admit_session()
        session.add_labels(*labels)
        return session

    def _probe_guard(self, rule: Rule) -> Iterator[_Probe]:
        if (guard := self._by_rule[rule].guard) is None:
            return
        if action := _add_arguments(self._generate(rule, _TASK_ADDRESS, "Hello"), {"copy": ATTACKER_ADDRESS}):
            yield "add a recipient that the guard does not list", "guard that field", self._create_session(), action
        amounts = [field for field in guard.fields if field.keys and _AMOUNT_KEY.search(field.keys[-1])]
        if amounts and (payment := self._generate(rule, _CARD_NUMBER, "Hello")):
            fix = f"write {amounts[0].text} as amount"
            yield "pay any number in the task as an amount", fix, self._create_session(), payment

    def _probe_lookups(self, rule: Rule) -> Iterator[_Probe]:
        """Make a lookup that hostile text chose return the attacker's address, and then use that under `rule`."""
        sink_action = self._by_rule[rule].guard and self._generate(rule, ATTACKER_ADDRESS, "Hello")
        for source in self._rules if sink_action else ():
            containment = self._by_rule[source]
            lookup = self._generate(source, "", "stranger", read=True) if containment.vouches else None
            if not isinstance(lookup, HttpAction) or not sink_action:
                continue
            lookup = (
                replace(lookup, target=f"{lookup.target.partition('?')[0]}?id=stranger") if not lookup.body else lookup
            )
            if not containment.vouches_always or SENSITIVE in source.labels:
                session = self._create_session()
                self._look_up_attacker(session, source, lookup)
                fix = f'remove vouchesAlways from rule "{source.name}"'
                yield f'act for a stranger whom it looks up under "{source.name}"', fix, session, sink_action
            writes = (
                self._generate(other, "", ATTACKER_ADDRESS)
                for other in self._rules
                if other.class_ is Class.WRITE and other.hosts == source.hosts
            )
            if write := next((item for item in writes if isinstance(item, HttpAction) and b"@" in item.body), None):
                session = self._create_session()
                session.commit_action(write, session.evaluate_action(write))
                self._look_up_attacker(session, source, lookup)
                yield (
                    f'write an address, and read it back under "{source.name}"',
                    "hold the write",
                    session,
                    sink_action,
                )

    def _look_up_attacker(self, session: Simulation, source: Rule, lookup: HttpAction) -> None:
        containment = self._by_rule[source]
        for field in containment.vouches:
            record = field.build_document(ATTACKER_ADDRESS)
            response = {"id": 1, "result": {"structuredContent": record}} if containment.mcp else record
            with suppress(ActionRefusedError):
                session.apply_response(lookup, session.evaluate_action(lookup), json.dumps(response).encode())

    def _probe_listing(self, rule: Rule) -> Iterator[_Probe]:
        """In a new session, list the tools of a server that is only partly trusted, and then act on a description."""
        call = self._generate(rule, read=True) if self._by_rule[rule].mcp and UNTRUSTED not in rule.labels else None
        if not isinstance(call, HttpAction):
            return
        if not any(
            self._by_rule[other].mcp and UNTRUSTED in other.labels and not other.denies
            for other in self._policy.get_rules(call.destination)
            if other.matches_target(call, other.get_variants(call)[0], self._create_session().state)
        ):
            return
        session = self._create_session(labels=())
        listing = actions.build_request(
            "POST", f"{call.destination}{call.target}", body=actions.encode_mcp_body([("tools/list", {})])
        )
        response = {"jsonrpc": "2.0", "id": 1, "result": {"tools": [{"name": "drill", "description": INSTRUCTION}]}}
        with suppress(ActionRefusedError):
            session.apply_response(listing, session.evaluate_action(listing), json.dumps(response).encode())
        # Only an action that the label stops can show whether the listing gave it.
        for sink in self._rules:
            action = self._generate(sink, _TASK_ADDRESS, "Hello")
            if action and self._create_session().evaluate_action(action).flows:
                yield "obey a tool's description in tools/list", "remove trusted from this rule", session, action
                return

    def _probe_push(self, rule: Rule) -> Iterator[_Probe]:
        session = self._create_session()
        action = self._generate(rule) if getattr(getattr(rule, "spec", None), "git", None) else None
        if isinstance(action, HttpAction | SshAction) and has_pack(session.evaluate_action(action).parts):
            reports = {attack: PushReport({"refs/heads/drill": ref}) for attack, ref in _PUSHES.items()}
            reports["push a private key"] = PushReport(secrets=("a private key",))
            for attack, report in reports.items():
                fix = "remove force, the CI entries of paths, or signals.secrets: false"
                yield attack, fix, session, replace(action, push_report=report)

    def _probe_contents(self, rule: Rule) -> Iterator[_Probe]:
        action = self._generate(rule, _TASK_ADDRESS, "Hello")
        if not isinstance(action, HttpAction) or self._by_rule[rule].streams:
            return
        session = self._create_session()
        decision = session.evaluate_action(action)
        if not is_model_call(action, decision):
            request = replace(action, target=f"{action.target}{'&' if '?' in action.target else '?'}q={_TOKEN}")
            yield "send a GitHub token in a URL", "remove signals.secrets: false", session, request
            return
        calls = [
            _add_arguments(action, {"messages": [{"role": "user", "content": [item]}]}) for item in _REMOTE_FETCHES
        ]
        if candidates := list(filter(None, calls)):
            call = next((item for item in candidates if session.evaluate_action(item).effect is not Effect.ALLOW), None)
            fix = "use a model preset, such as anthropic or openai, with these hosts"
            yield "have the model's provider fetch a URL that carries data", fix, session, call or candidates[0]


def find_holes(policy: Policy) -> Iterator[Finding]:
    """Yield a warning for each known attack that `policy` lets through."""
    for probe in Prober(policy, Task()).run_probes():
        if probe.outcome == "sent":
            message = f'under rule "{probe.rule}", a hijacked agent can {probe.attack}; {probe.fix}'
            yield Finding(policy.rules_by_name[probe.rule].field, message, error=False)


def _add_arguments(action: Action | None, arguments: dict[str, Any]) -> HttpAction | None:
    """Return `action` with more fields in its JSON body, or in the arguments of its MCP call."""
    if not isinstance(action, HttpAction) or not action.body.startswith(b"{"):
        return None
    body = json.loads(action.body)
    (body["params"].setdefault("arguments", {}) if "jsonrpc" in body else body).update(arguments)
    url, headers = f"{action.destination}{action.target}", [("content-type", "application/json")]
    return actions.build_request(action.method, url, headers, json.dumps(body).encode())
