import subprocess
import sys

import msgspec
import pytest

from outgate.action import Destination
from outgate.decide import decide
from outgate.loader.compiler import compile_policy
from outgate.model.spec import Spec
from outgate.policy.findings import PolicyError
from outgate.protocols.ssh.action import AccessMode, ForwardAction, SftpAction, SshAction, create_path_access
from outgate.protocols.ssh.commands import MAX_COMMAND_BYTES
from outgate.protocols.ssh.forward import parse_forward_target
from outgate.protocols.ssh.script import MAX_SCRIPT_BYTES
from outgate.reasons import ActionRefusedError
from outgate.state import State

SSH_SERVER = Destination("ssh", "box.test", 22)
HOST_KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIGV4YW1wbGUtaG9zdC1rZXktZm9yLWRvY3MtMDAx"
ANY_COMMAND = {"anyCommand": True, "stdin": True, "pty": True}


def compile_ssh_policy(*rules):
    def complete_rule(index, rule):
        permitting = (
            {} if rule.get("effect") == "deny" else {"users": ["deploy"], "hostKeys": [HOST_KEY], "class": "write"}
        )
        fields = {"name": f"r{index}", "hosts": ["box.test"], **permitting, **rule}
        return {name: value for name, value in fields.items() if value is not None}

    return compile_policy(msgspec.convert({"ssh": [complete_rule(*entry) for entry in enumerate(rules)]}, Spec))


def evaluate_action(rules, action, user="deploy", **fields):
    if action is None or isinstance(action, str):
        action = SshAction(SSH_SERVER, user, action, **fields)
    return decide(compile_ssh_policy(*rules), State(), action, 0)


@pytest.mark.parametrize(
    ("pattern", "matching", "others"),
    [
        ("systemctl restart api", ["systemctl  'restart' \"api\"\n"], ["systemctl restart api x", "systemctl restart"]),
        ("journalctl -u * -f", ["journalctl -u 'a b' -f"], ["journalctl -u a b -f", "journalctl -u -f"]),
        (
            "ls *",
            ["ls", "ls a 'b;c'"],
            ["ls -l", "ls *", "ls $A", "ls ~", "ls | sh", "ls >a", "ls &", "/bin/ls", "A=b ls"],
        ),
        ("echo '*'", ["echo \\*"], ["echo a", "echo *"]),
        ("git show *", ["git show HEAD~1 v1^ a#b"], ["git show `id`"]),
        ("cat /log/*.log", ["cat /log/a.log", "cat /log/*.log"], ["cat /log/a/b.log", "cat /log/../a.log"]),
        ("cat /log/**", ["cat /log/a/b"], ["cat /log/../etc/passwd", "cat /log/a /etc/passwd", "cat /logs"]),
        ("cat *.txt", ["cat a.txt"], ["cat --file=a.txt", "cat ../a.txt"]),
        ("tar --file=/b/* x", ["tar --file=/b/a x"], ["tar --file=/b/.. x"]),
    ],
)
def test_command_pattern_matches_by_argv(pattern, matching, others):
    reasons = {command: evaluate_action([{"commands": [pattern]}], command).reason for command in matching + others}
    assert reasons == dict.fromkeys(matching, "rule-allows") | dict.fromkeys(others, "no-rule")


WRAPPED_COMMANDS = [
    "rm -rf /data",
    "/bin/rm -v -rf //data/",
    "'r'm -rf /x/../data",
    "true; rm -rf /data",
    "true && rm -rf /data 2>&1",
    "true\nrm -rf /data",
    "rm >/dev/null -rf /data",
    "sudo -u root rm -rf /data",
    "sudo -s",
    "env -S 'rm -rf /data'",
    "A=b rm -rf /data",
    "sh -c 'rm -rf /data'",
    "echo rm -rf /data | bash",
    "echo /data | xargs rm -rf",
    ". ./script",
    "$(echo rm) -rf /data",
    "rm -rf /dat?",
    "(rm -rf /data)",
    "cat <<E\n`rm -rf /data`\nE",
    None,
]


@pytest.mark.parametrize("command", WRAPPED_COMMANDS)
def test_wrapped_command_does_not_bypass_deny_or_approve_rule(command):
    assert (
        evaluate_action([ANY_COMMAND, {"effect": "deny", "commands": ["rm -rf /data"]}], command).reason
        == "rule-denies"
    )
    held = evaluate_action([{"effect": "approve", "commands": ["rm -rf /data"]}, ANY_COMMAND], command)
    assert (held.reason, held.rule.name) == (
        "rule-needs-approval" if command == WRAPPED_COMMANDS[0] else "ambiguous",
        "r0",
    )


def test_pty_or_stdin_does_not_bypass_approval():
    rules = [{"effect": "approve", "commands": ["reboot"]}, ANY_COMMAND]
    assert {evaluate_action(rules, "reboot", **{field: True}).reason for field in ("pty", "stdin")} == {"ambiguous"}


@pytest.mark.parametrize("command", ["ls /data", "git rm -rf /data", "ls | wc -l", "make 2>&1 && echo rm", "find ."])
def test_unrelated_command_matches_any_command_rule(command):
    for effect in ("deny", "approve"):
        assert (
            evaluate_action([{"effect": effect, "commands": ["rm -rf /data"]}, ANY_COMMAND], command).reason
            == "rule-allows"
        )


def test_unanalyzable_script_is_not_refused_for_higher_class_rule():
    rules = [{"commands": ["reboot"], "class": "destructive"}, ANY_COMMAND]
    assert (evaluate_action(rules, "echo $HOME").reason, evaluate_action(rules, "true; reboot").reason) == (
        "rule-allows",
        "ambiguous",
    )


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("echo 'a", "malformed"),
        ("if", "malformed"),
        (" ", "malformed"),
        ("a\0b", "malformed"),
        ("é" * 20000, "too-large"),
    ],
    ids=range(5),
)
def test_invalid_command_is_refused_under_any_command(command, reason):
    assert evaluate_action([ANY_COMMAND], command).reason == reason


@pytest.mark.parametrize("unit", ["(", "$(", "'", '"', "a|", "<<a ", "{", "\\", "${", "a;", "sudo ", "[[ ", "`"])
def test_maximum_length_pathological_command_is_denied(unit):
    for size in (MAX_SCRIPT_BYTES, MAX_COMMAND_BYTES):
        command = unit * (size // len(unit))
        assert (
            evaluate_action([{"effect": "deny", "commands": ["a b *"]}, {"commands": ["ls"]}], command).effect == "deny"
        )


def test_oversized_script_is_allowed_by_any_command_and_denied_by_deny_rule():
    script = "true; " * MAX_SCRIPT_BYTES
    assert evaluate_action([ANY_COMMAND], script).reason == "rule-allows"
    assert evaluate_action([ANY_COMMAND, {"effect": "deny", "commands": ["reboot"]}], script).reason == "rule-denies"


def test_highest_code_point_does_not_crash_the_shell_grammar():
    assert evaluate_action([ANY_COMMAND], "echo {\U0010ffff..1}").reason in ("rule-allows", "malformed")


def test_plain_command_does_not_load_the_shell_grammar():
    code = "import sys, outgate.protocols.ssh.rule as r; r.parse_command('ls'); sys.exit('tree_sitter' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize(
    ("options", "fields", "expected_message"),
    [
        ({"stdin": True}, {"stdin": True}, "stdin: true"),
        ({"pty": True}, {"pty": True}, "pty: true"),
        ({"env": (("LC_ALL", "C"),)}, {"env": ["LC_*"]}, "LC_ALL under env"),
        ({"user": "root"}, {"users": ["root"]}, "only for the users deploy"),
    ],
)
def test_ssh_option_is_denied_unless_rule_enables_it(options, fields, expected_message):
    assert expected_message in evaluate_action([{"commands": ["ls"]}], "ls", **options).detail
    assert evaluate_action([{"commands": ["ls"], **fields}], "ls", **options).effect == "allow"


def test_each_deny_rule_field_denies_independently():
    forward = ForwardAction(SSH_SERVER, "deploy", Destination("tcp", "db.test", 5432))
    allow = ANY_COMMAND | {"forward": ["*.test:5432"], "sftp": {"read": ["/**"]}}
    read = SftpAction(SSH_SERVER, "deploy", "open", (create_path_access(AccessMode.READ, "/etc/Shadow"),))
    actions = [SshAction(SSH_SERVER, "deploy", "ls"), SshAction(SSH_SERVER, "deploy", "ls", pty=True), forward, read]
    for fields, denied in (
        ({}, [0, 1, 2, 3]),
        ({"users": ["root"]}, []),
        ({"users": ["Deploy"], "anyCommand": True}, [0, 1]),
        ({"pty": True, "forward": ["db.test"]}, [1, 2]),
        ({"sftp": {"read": ["/etc/shadow"]}}, [3]),
    ):
        effects = [evaluate_action([allow, {"effect": "deny", **fields}], action).effect for action in actions]
        assert effects == ["deny" if index in denied else "allow" for index in range(4)]


@pytest.mark.parametrize("host", ["169.254.169.254", "::ffff:169.254.169.254", "metadata.google.internal."])
def test_forward_to_metadata_endpoint_is_refused(host):
    with pytest.raises(ActionRefusedError, match="metadata endpoint"):
        parse_forward_target(compile_ssh_policy(), host, 80)


def test_sftp_lookup_is_allowed_only_for_listed_paths_and_their_parents():
    rules = [{"sftp": {"read": ["/srv/*/logs/**"]}, "class": None}]
    lookups = {
        path: (create_path_access(AccessMode.LOOK_UP, path),)
        for path in ("/", "/srv", "/srv/a", "/srv/a/logs/x", "/srv/a/x", "/e")
    }
    effects = [
        evaluate_action(rules, SftpAction(SSH_SERVER, "deploy", "stat", accesses)).effect
        for accesses in lookups.values()
    ]
    assert effects == ["allow"] * 4 + ["deny"] * 2


def test_sftp_operation_under_different_credential_is_ambiguous():
    action = SftpAction(SSH_SERVER, "deploy", "open", (create_path_access(AccessMode.READ, "/a"),), "other")
    assert evaluate_action([{"sftp": {"read": ["/a"]}}], action).reason == "ambiguous"


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"users": None}, 'ssh[0].users: rule "r0" names no user'),
        ({"users": ["*"]}, 'ssh[0].users[0]: "*" is not a user name'),
        ({"hostKeys": None}, 'ssh[0].hostKeys: rule "r0" cannot verify its server'),
        ({"hostKeys": ["SHA256:abc"]}, "ssh[0].hostKeys[0]: "),
        ({"hostCAs": [HOST_KEY.replace("ed25519", "rsa")]}, "ssh[0].hostCAs[0]: "),
        ({"class": None}, "permits commands, so it must state its class"),
        ({"commands": None}, "permits nothing"),
        ({"commands": ["a | b"]}, 'ssh[0].commands[0]: "a | b" is not one plain command'),
        ({"anyCommand": True}, "its commands limit nothing"),
        ({"env": ["*"]}, "ssh[0].env[0]: "),
        ({"forward": ["db"]}, 'ssh[0].forward[0]: "db" needs a port'),
        ({"forward": ["*:80"]}, "replace * with hosts"),
        ({"sftp": {}}, "ssh[0].sftp: this names no path"),
        ({"sftp": {"read": ["logs"]}}, '"logs" is not an absolute path'),
        ({"sftp": {"read": ["/logs/"]}}, "write /dir/**"),
        ({"commands": None, "sftp": {"read": ["/a"]}, "pty": True}, "pty has no effect"),
        ({"effect": "deny", "hostKeys": [HOST_KEY]}, "hostKeys has no effect"),
    ],
)
def test_invalid_ssh_rule_error_names_field(rule, message):
    with pytest.raises(PolicyError) as raised:
        compile_ssh_policy({"commands": ["ls"], **rule})
    assert message in str(raised.value)


def test_rsync_wildcard_options_with_fixed_path_get_warning():
    [warning] = compile_ssh_policy({"commands": ["rsync --server * . /up"], "stdin": True}).warnings
    assert "rrsync" in warning.message
