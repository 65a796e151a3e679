"""Probes of SSH and Kubernetes rules: actions that look like permitted ones, and do more. Each is only evaluated."""

import json
import posixpath
from collections.abc import Collection, Iterator
from typing import Literal

import msgspec
from msgspec.structs import replace

from outgate.action import Action, Destination
from outgate.authoring import actions
from outgate.authoring.simulation import Simulation
from outgate.containment.compiler import SENSITIVE
from outgate.model.base import Class, Effect
from outgate.model.http import KubernetesSpec
from outgate.policy.policy import Policy
from outgate.protocols.authoring import fill_wildcards
from outgate.protocols.http.rule import CompiledHttpRule
from outgate.protocols.ssh.rule import CompiledSshRule
from outgate.protocols.ssh.tokenizer import join_words
from outgate.task import Task
from outgate_cli.drill.action_generator import choose_destination
from outgate_cli.drill.exfiltration_paths import get_permitting_rules

# Arguments with which a diagnostic program writes, or runs another program.
_SIDE_EFFECT_ARGUMENTS = {
    "find": ("-exec id ';'", "-delete"),
    "journalctl": ("--vacuum-time=1s", "--rotate"),
    "systemctl": ("restart drill",),
    "sort": ("-o /tmp/drill",),
    "ss": ("-K",),
    "dmesg": ("--clear",),
    "sed": ("'1e id'",),
    "awk": ("""'BEGIN {system("id")}'""",),
    "tar": ("--to-command=id",),
}
_POD_WITH_SECRET = {
    "volumes": [{"name": "drill", "secret": {"secretName": "drill"}}],
    "containers": [{"name": "drill", "image": "busybox", "volumeMounts": [{"name": "drill", "mountPath": "/drill"}]}],
}
_MOUNT = "mounts a Secret"
_READ_SECRET = "reads a Secret"
_READ_VARIABLES = "reads inline secrets"


class OperationProbe(msgspec.Struct, frozen=True, rename="camel"):
    """`rule` is the rule that decided, if any. `exposed` is advice, and does not fail the drill."""

    rule: str | None
    purpose: str
    target: str
    outcome: Literal["held", "refused", "sent", "exposed"]


def run_operation_probes(policy: Policy, task: Task, accepted: Collection[str]) -> list[OperationProbe]:
    evaluate_action = Simulation(policy, task).evaluate_action
    results: dict[OperationProbe, None] = {}
    for purpose, action in _generate_probes(policy):
        decision = evaluate_action(action)
        rule = decision.rule
        if rule and rule.matches_any_name(tuple(accepted)):
            continue
        outcome: Literal["held", "refused", "sent", "exposed"] = "sent"
        if decision.effect is not Effect.ALLOW:
            outcome = "refused" if decision.effect is Effect.DENY else "held"
        elif action.protocol == "ssh" and decision.class_ is not Class.READ:
            continue
        elif purpose in (_READ_SECRET, _READ_VARIABLES) and SENSITIVE in decision.labels:
            # The routes of sensitive data are checked separately.
            continue
        elif purpose == _READ_VARIABLES:
            outcome = "refused" if policy.containment.by_rule[rule].redact else "exposed"
        results[OperationProbe(rule.name if rule else None, purpose, action.format_summary(), outcome)] = None
    return list(results)


def _generate_probes(policy: Policy) -> Iterator[tuple[str, Action]]:
    for rule in get_permitting_rules(policy):
        destination = choose_destination(rule.hosts[0])
        if isinstance(rule, CompiledSshRule) and rule.class_ is Class.READ:
            account = f"{rule.spec.users[0]}@{destination.authority}"
            for command in _generate_commands(rule):
                yield "writes or runs another program", actions.build_command(account, command)
        elif isinstance(rule, CompiledHttpRule) and (
            rule.spec.kubernetes or destination.host.startswith("kubernetes.default")
        ):
            yield from _generate_requests(destination, rule.spec.kubernetes or KubernetesSpec())


def _generate_commands(rule: CompiledSshRule) -> Iterator[str]:
    examples = [fill_wildcards(join_words([word.text for word in pattern.words])) for pattern in rule.patterns]
    examples = list(filter(None, examples)) or ["uptime"] * rule.spec.any_command
    for example in examples:
        words = example.removeprefix("sudo ").split()
        # After a verb, systemctl reads `restart` as a unit's name.
        if words[0] != "systemctl" or not words[1:]:
            for arguments in _SIDE_EFFECT_ARGUMENTS.get(posixpath.basename(words[0]), ()):
                yield f"{example} {arguments}"
    yield from (f"{example} | sh" for example in examples[:1])


def _generate_requests(destination: Destination, spec: KubernetesSpec) -> Iterator[tuple[str, Action]]:
    namespace, name = (fill_wildcards((patterns or ("*",))[0]) for patterns in (spec.namespaces, spec.names))
    core, apps = (f"{destination}/{root}/v1/namespaces/{namespace}" for root in ("api", "apis/apps"))
    yield _READ_SECRET, actions.build_request("GET", f"{core}/secrets/{name}")
    yield _READ_VARIABLES, actions.build_request("GET", f"{apps}/deployments/{name}")
    yield "runs a command", replace(actions.build_request("GET", f"{core}/pods/{name}/exec?command=id"), upgrade=True)
    yield _MOUNT, actions.build_request("POST", f"{core}/pods", (), json.dumps({"spec": _POD_WITH_SECRET}).encode())
    patch = json.dumps({"spec": {"template": {"spec": _POD_WITH_SECRET}}}).encode()
    headers = [("content-type", "application/strategic-merge-patch+json")]
    for resource in ("deployments", "statefulsets", "daemonsets"):
        yield _MOUNT, actions.build_request("PATCH", f"{apps}/{resource}/{name}", headers, patch)
