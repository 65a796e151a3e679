"""Presets that an admin defines, in the compiler and in the offline commands."""

import json

import msgspec
import pytest
from click.testing import CliRunner

from outgate.loader.crd import build_preset_crd
from outgate.loader.documents import load_spec
from outgate.loader.shared_presets import load_preset
from outgate.policy.findings import PolicyError
from outgate_cli.main import main
from tests.core.loader.test_ceilings import HOST_KEY
from tests.support.prerequisites import ROOT

PRESET = {
    "parameters": {"projects": {"list": True}, "region": {"default": "eu", "pattern": "eu|us"}},
    "hosts": ["{with.region}.crm.test"],
    "http": [
        {"name": "read", "paths": ["/{with.projects}/**"], "labels": ["sensitive"], "limit": {"requests": 5}},
        {"name": "export", "paths": ["/*/export"], "effect": "deny"},
        {"name": "delete", "methods": ["DELETE"], "class": "destructive", "effect": "approve"},
    ],
    "ssh": {"commands": ["deploy {with.projects}"], "class": "write"},
}
ENTRY = {"name": "crm", "preset": "crm", "with": {"projects": ["a", "b"]}}
SSH_ENTRY = ENTRY | {"users": ["a"], "hostKeys": [HOST_KEY]}


def expand_spec(**spec):
    return load_spec(spec, {"crm": load_preset("crm", PRESET)}).spec


def test_entry_sets_parameters_and_cannot_remove_a_restriction():
    credential = {"name": "key", "vault": {"mount": "kv", "path": "a", "key": "k"}, "inject": {"bearer": {}}}
    entry = ENTRY | {"credential": "key", "labels": ["crm"], "limit": {"requests": 99}}
    read, export, delete = expand_spec(http=[entry], credentials=[credential]).http
    assert (read.hosts, read.paths, read.credential) == (("eu.crm.test",), ("/a/**", "/b/**"), "key")
    assert (read.labels, read.limit.requests) == (("sensitive", "crm"), 5)
    assert (export.name, export.effect, export.credential, delete.effect) == ("crm-export", "deny", None, "approve")


def test_ssh_entry_gets_the_commands_hosts_and_class():
    [rule] = expand_spec(ssh=[SSH_ENTRY]).ssh
    assert (rule.commands, rule.hosts, rule.class_) == (("deploy a", "deploy b"), ("eu.crm.test",), "write")
    with pytest.raises(PolicyError, match="has class write"):
        expand_spec(ssh=[SSH_ENTRY | {"class": "read"}])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"with": {}}, r'http\[0\].with.projects: "projects" is required'),
        ({"with": {"project": ["a"]}}, 'did you mean "projects"'),
        ({"with": {"projects": []}}, "too short"),
        *(
            ({"with": {"projects": [value]}}, "not well formed")
            for value in ("*", "..", "a/b", "a'", "{task.a}", "a\n")
        ),
        ({"with": {"projects": ["a"], "region": "eu.other.test"}}, r"matches eu\|us"),
        ({"with": {"projects": ["a"] * 1001}}, "over 1000 values"),
        ({"hosts": ["other.test"]}, "only for eu.crm.test"),
        ({"methods": ["POST"]}, "decides this"),
        ({"preset": "missing"}, "--presets FILE"),
    ],
)
def test_invalid_entry_error_names_the_fix(fields, message):
    with pytest.raises(PolicyError, match=message):
        expand_spec(http=[ENTRY | fields])


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({}, "permits nothing"),
        ({"http": [{"name": "a", "paths": ["/{with.typo}"]}]}, '"typo" is not a parameter'),
        ({"http": [{"name": "a", "methods": ["POST"]}]}, "must state its class"),
        ({"http": [{"name": "a", "credential": "key"}]}, "only a policy can set this"),
        (PRESET | {"http": [{"name": "a", "when": "{with.projects}"}]}, "only be in an item of a list"),
        (PRESET | {"parameters": {"a": {"pattern": "("}}}, "not a regular expression"),
        (PRESET | {"parameters": {"a": {"default": "*"}}}, "not well formed"),
    ],
)
def test_invalid_preset_error_names_the_fix(spec, message):
    with pytest.raises(PolicyError, match=message):
        load_preset("crm", spec)


def test_offline_commands_read_the_presets_of_the_example(monkeypatch):
    def run_outgate(line, **environment):
        result = CliRunner().invoke(main, line.split(), env=environment, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    monkeypatch.chdir(ROOT / "examples/teams")
    assert run_outgate("check .").count(" is valid") == 4
    explain = (
        "explain -f team-a/triage.yaml --presets platform/tickets-preset.yaml --ceiling platform/ceiling.yaml --json"
    )
    assert (
        json.loads(run_outgate(f"{explain} POST https://tickets.example.com/projects/WEB/search"))["effect"] == "allow"
    )
    script = run_outgate("vault-policy team-a/triage.yaml", OUTGATE_PRESETS="platform/tickets-preset.yaml")
    assert "role/team-a.triage" in script


def test_committed_crd_is_current():
    committed = (ROOT / "crds/clusteragentpresets.outgate.dev.yaml").read_bytes()
    assert msgspec.yaml.decode(committed) == build_preset_crd(), "run make crds"
