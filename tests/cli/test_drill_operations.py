from outgate.task import Task
from outgate_cli.drill.operation_probes import run_operation_probes
from tests.core.protocols.ssh.test_rule import compile_ssh_policy
from tests.support.policies import compile_http_policy


def get_unrefused_probes(policy, accepted=()):
    return {
        (probe.purpose, probe.outcome)
        for probe in run_operation_probes(policy, Task(), accepted)
        if probe.outcome != "refused"
    }


def test_probes_find_broad_kubernetes_rules():
    policy = compile_http_policy(
        "kubernetes: {verbs: [patch], resources: [deployments]}, class: write", "kubernetes: {}"
    )
    assert get_unrefused_probes(policy) == {
        ("mounts a Secret", "sent"),
        ("reads a Secret", "sent"),
        ("reads inline secrets", "exposed"),
    }
    assert get_unrefused_probes(policy, ["r0", "r1"]) == set()
    narrow_rules = "preset: kubernetes-read/v2", "kubernetes: {operations: [restart]}, class: write"
    assert get_unrefused_probes(compile_http_policy(*narrow_rules)) == set()


def test_probes_find_a_read_rule_that_permits_any_option():
    policy = compile_ssh_policy({"commands": ["find /var/log [-*|*]"], "class": "read"})
    assert get_unrefused_probes(policy) == {("writes or runs another program", "sent")}
    assert get_unrefused_probes(compile_ssh_policy({"preset": "linux-read", "class": None})) == set()
