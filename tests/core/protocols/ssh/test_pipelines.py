import random
import subprocess
from fnmatch import fnmatchcase

import pytest

from outgate.protocols.ssh.commands import MAX_PIPELINE_STAGES
from outgate.protocols.ssh.tokenizer import WILDCARD, split_pipeline
from tests.core.protocols.ssh.test_rule import ANY_COMMAND, compile_ssh_policy, evaluate_action
from tests.support.prerequisites import require_program

READ = {
    "class": "read",
    "commands": ["systemctl status *", "head -5", "tail /var/log/*.log", "find /var/log *", "echo *", "psql app"],
}
RESTART = {"class": "destructive", "effect": "approve", "commands": ["systemctl restart *"]}


@pytest.mark.parametrize(
    ("pattern", "command"),
    [
        ("find /var/log *", "find /var/log -exec sudo systemctl restart nginx ';'"),
        ("find /var/log *", "find /var/log '-delete'"),
        ("journalctl -u * *", "journalctl -u nginx --vacuum-time=1s"),
        ("journalctl -u * -f", "journalctl -u --rotate -f"),
        ("less *", "less '+!id' a"),
        ("cat *.log", "cat +a.log"),
        ("tail /a", "tail -n 5 /var/log/*.log 2>&1"),
    ],
)
def test_wildcard_matches_no_option_and_refusal_shows_permitting_pattern(pattern, command):
    decision = evaluate_action([{"commands": [pattern]}], command)
    assert decision.reason == "no-rule"
    assert evaluate_action([{"commands": [decision.detail.split("`")[1]]}], command).effect == "allow"


@pytest.mark.parametrize(
    ("arguments", "expected_effect"),
    [
        *((text, "allow") for text in ("", "-f /l/a /l/b", "-fqn5", "-qn 5 /l/*", "--lines=-5", "--lines 5", "-11")),
        *((text, "deny") for text in ("-fx", "-n", "-n -x", "-n /l/*", "-qn /l/*", "--line=5", "-1n /etc/a", "-- -f")),
    ],
)
def test_group_matches_its_alternatives_in_getopt_spellings(arguments, expected_effect):
    rule = {"commands": ["tail [-f|-q|-1|-n *|--lines *|/l/**]"]}
    assert evaluate_action([rule], f"tail {arguments}").effect == expected_effect


@pytest.mark.parametrize("rules", [[READ, RESTART], [RESTART, READ]])
@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("systemctl status nginx | head -5", ("allow", "read")),
        ("systemctl status nginx 2>&1|head -5 2>/dev/null", ("allow", "read")),
        ("tail /var/log/*.log 2> /dev/null", ("allow", "read")),
        ("tail /var/log/app-[0-9]?.log", ("allow", "read")),
        ("systemctl restart nginx 2>&1 | head -5", ("approve", "destructive")),
        ("echo y | systemctl restart nginx", ("approve", "destructive")),
    ],
)
def test_pipeline_has_strictest_effect_and_highest_class(rules, command, expected):
    decision = evaluate_action(rules, command)
    assert (decision.effect, decision.class_) == expected


@pytest.mark.parametrize(
    "command",
    [
        *("echo a | sh", "echo a | head -6", "echo a || head -5", "echo a |& head -5", "echo a |", "| head -5"),
        *("echo a 2>/tmp/x", "echo a 2>/dev/nullx", "echo a2>&1", "echo a 2>&1x", "echo a 2>&1; id", "echo a >&2"),
        *("tail /var/log/*", "tail /var/*/a.log", "tail /var/log/.*/a.log", "tail /var/log/*/../../a.log"),
        *("echo *", "echo ''*", "echo ?a", "echo -*", "echo /a/.?", "echo /a/**", "ech* a", "echo a | A=b head -5"),
        "echo 'drop table a' | psql app",
        "echo a" + " | head -5" * MAX_PIPELINE_STAGES,
    ],
)
def test_pipeline_with_unlisted_stage_or_unconfined_syntax_is_denied(command):
    assert evaluate_action([READ, RESTART], command).effect == "deny"


@pytest.mark.parametrize(
    ("pattern", "command"),
    [("grep * /l/a", "grep /etc/* /l/a"), ("cp /l/* /b", "cp /l/* /b"), ("uniq /l/*", "uniq /l/*")],
)
def test_glob_is_denied_where_additional_words_change_the_command(pattern, command):
    assert evaluate_action([{"commands": [pattern]}], command).effect == "deny"


def test_deny_rule_applies_to_each_stage_and_each_possible_expansion():
    rules = [{"commands": ["cat /l/**", "wc"]}, {"effect": "deny", "commands": ["cat /l/secure"]}]
    commands = ["wc | cat /l/secure", "cat /l/s*", "cat /l/*", "cat /l//se?ure", "cat /l/app/* | wc"]
    assert [evaluate_action(rules, command).reason for command in commands] == ["rule-denies"] * 4 + ["rule-allows"]


def test_git_block_permits_no_stage_or_redirection():
    rules = [{"git": {"repos": ["a/b"], "push": ["refs/heads/x"]}}, {"commands": ["cat"], "stdin": True}]
    for command in ("cat | git-receive-pack a/b", "git-receive-pack a/b | cat", "git-receive-pack a/b 2>&1"):
        assert evaluate_action(rules, command, stdin=True).effect == "deny"


def test_pipeline_has_the_labels_of_every_stage_and_cannot_pipe_them_into_a_write():
    rules = [
        {"commands": ["wc"], "class": "read"},
        {"commands": ["cat /s"], "class": "read", "labels": ["sensitive"]},
        {"commands": ["publish"]},
    ]
    assert "sensitive" in evaluate_action(rules, "wc | cat /s | wc").labels
    assert evaluate_action(rules, "cat /s | publish").reason == "ambiguous"
    assert evaluate_action([*rules, ANY_COMMAND | {"effect": "approve"}], "cat /s | publish").effect == "deny"


def test_each_stage_is_charged_to_its_limit():
    rules = [{"commands": ["reboot"], "limit": {"requests": 1}}]
    assert evaluate_action(rules, "reboot | reboot").reason == "budget-spent"


@pytest.mark.parametrize("pattern", ["a [", "a []", "a [b|]", "a [[b]]", "a ]", "[a]", "a 2>&1", "a ?"])
def test_malformed_group_is_a_policy_error(pattern):
    with pytest.raises(Exception, match="is not one plain command"):
        compile_ssh_policy({"commands": [pattern]})


FRAGMENTS = [
    *("a", "-x", "d/", "d/", "./", "*", "?", "[a-z]", ".", "..", "/", "2", "=", "~", "#", "''", "'a |b'", '"*"', "\\|"),
    *(" ", " ", " ", "\\ ", "2>&1", " 2>&1", " 2>/dev/null", "|", " | show ", "|show ", "||", "&", ">", "\\"),
]


@pytest.mark.parametrize("shell", ["bash", "dash"])
def test_evaluated_words_of_a_pipeline_are_what_a_real_shell_runs(shell, tmp_path):
    for name in ("-delete", "a", "d/-x", "d/a", "d/a b", "d/.hidden", "d/d/a"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    generator = random.Random(24)
    texts = ("show " + "".join(generator.choices(FRAGMENTS, k=generator.randint(1, 8))) for _ in range(2000))
    pipelines = {
        text: stages
        for text in texts
        if (stages := split_pipeline(text)) and all(words[0] == "show" for words in stages)
    }
    assert sum(len(stages) > 1 for stages in pipelines.values()) > 50
    assert sum(WILDCARD in "".join(stages[0]) for stages in pipelines.values()) > 20
    # Each stage copies its input and appends its arguments, so the output lists the stages in order.
    show = 'show() { while IFS= read -r line; do echo "$line"; done; printf "%s\\t" show "$@"; echo; }\n'
    script = show + "".join(f"{text}\necho END\n" for text in pipelines)
    output = subprocess.run(
        [require_program(shell), "-c", script], cwd=tmp_path, input="", capture_output=True, text=True, check=True
    ).stdout
    for (text, stages), lines in zip(pipelines.items(), output.split("END\n")[:-1], strict=True):
        for words, line in zip(stages, lines.splitlines(), strict=True):
            assert is_expansion(words, line.split("\t")[:-1]), text


def is_expansion(words, arguments):
    """Whether each word became itself, or each glob one or more paths within it, none an option or a new `..`."""
    if not words or not arguments:
        return not words and not arguments
    word, argument = words[0], arguments[0]
    if WILDCARD not in word:
        return word == argument and is_expansion(words[1:], arguments[1:])
    expected, actual = ([segment for segment in path.split("/") if segment] for path in (word, argument))
    return (
        not argument.startswith("-")
        and len(expected) == len(actual)
        and all(
            name == glob or (name != ".." and fnmatchcase(name, glob.replace("*", "[*]").replace(WILDCARD, "*")))
            for name, glob in zip(actual, expected, strict=True)
        )
        and (is_expansion(words[1:], arguments[1:]) or is_expansion(words, arguments[1:]))
    )
