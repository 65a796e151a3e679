"""The table of protocols covers the policy model, and each entry is complete."""

import subprocess
import sys
from types import SimpleNamespace
from typing import get_args, get_type_hints

import pytest

from outgate.action import Scheme
from outgate.authoring import actions
from outgate.authoring.reconstruction import reconstruct_action
from outgate.event_builders import extract_facts, format_target
from outgate.model.rule import RuleSpec
from outgate.model.spec import Spec
from outgate.protocols.registry import PROTOCOL_NAME_BY_SCHEME, PROTOCOLS


def test_every_rule_field_and_scheme_has_a_protocol():
    item_types = {name: next(iter(get_args(hint)), None) for name, hint in get_type_hints(Spec).items()}
    rule_fields = {name for name, item in item_types.items() if isinstance(item, type) and issubclass(item, RuleSpec)}
    assert rule_fields == PROTOCOLS.keys()
    assert set(get_args(Scheme)) == PROTOCOL_NAME_BY_SCHEME.keys()


@pytest.mark.parametrize("name", PROTOCOLS)
def test_a_ceiling_gets_a_deny_rule_for_every_protocol(name):
    rule_type = get_args(get_type_hints(Spec)[name])[0]
    (rule,) = PROTOCOLS[name].create_deny_all_rules("ceiling.c", ("x.test",), Spec(**{name: (rule_type(name="a"),)}))
    assert (rule.name, rule.hosts, rule.effect) == (f"ceiling.c.{name}", ("x.test",), "deny")


def test_a_policy_without_ssh_rules_loads_neither_ssh_nor_authoring_code():
    script = """
import sys, outgate_sidecar.sidecar
from outgate.loader.documents import load_spec
tcp_rules = [{"name": "b", "hosts": ["b.test:1"], "class": "read"}]
load_spec({"http": [{"name": "a", "hosts": ["a.test"]}], "tcp": tcp_rules})
print(*sys.modules)
"""
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "outgate.protocols.registry" in modules
    assert {"asyncssh", "tree_sitter", "outgate.protocols.ssh.rule", "outgate.protocols.authoring"}.isdisjoint(modules)


@pytest.mark.parametrize(
    "action",
    [
        actions.build_request("GET", "https://a.test/x?page=2"),
        actions.build_command("https://b.test/@a.test", "ls -l", stdin=True),
        actions.build_file_access("deploy@a.test", "read", "/etc/motd"),
        actions.build_forward("deploy@a.test", "db.test:5432"),
        actions.build_connection("db.test:5432"),
    ],
    ids=lambda action: action.format_summary(),
)
def test_an_action_is_rebuilt_from_its_record_by_its_own_protocol(action):
    record = SimpleNamespace(target=format_target(action), facts=extract_facts(action))
    assert reconstruct_action(record).action == action
