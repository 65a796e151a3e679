"""Differential tests of the command tokenizer against bash and dash."""

import os
import shlex
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outgate.protocols.ssh.commands import parse_command
from outgate.protocols.ssh.patterns import CommandPattern
from outgate.protocols.ssh.tokenizer import split_command
from outgate.reasons import ActionRefusedError
from tests.support.prerequisites import require_program

INERT = ["a", "b1", "2", "-x", "/", ".", "=", ":", ",", "%", "@", "+", "é", "中", " ", " ", " ", "\t"]
METACHARACTERS = [
    *"'\"\\$`;&|<>(){}[]*?~#!^\n\r\x01\x7f\xa0",
    "$HOME",
    "$(show)",
    "{a,b}",
    "\\\n",
    "&&",
    "2>&1",
    "a=~",
    "$'",
]
ANY_TEXT = st.lists(st.sampled_from(INERT + METACHARACTERS), max_size=4).map("".join)
FRAGMENTS = st.one_of(
    st.sampled_from(INERT),
    st.sampled_from(INERT),
    st.sampled_from(METACHARACTERS),
    st.sampled_from(METACHARACTERS).map(lambda text: f"\\{text}"),
    ANY_TEXT.map(lambda text: f"'{text}'"),
    ANY_TEXT.map(lambda text: f'"{text}"'),
)
PREFIXES = st.sampled_from(
    ["show ", "show ", "show ", " show ", "s'ho'w ", "\\show ", "A=b show ", "! show ", "time show "]
)
COMMANDS = st.builds(lambda start, rest: start + "".join(rest), PREFIXES, st.lists(FRAGMENTS, max_size=5))


@pytest.fixture(scope="module")
def shells(tmp_path_factory):
    """A function that runs a command in bash and dash, with `show` as the only program, and yields each argv."""
    directory = tmp_path_factory.mktemp("shell")
    (directory / "show").write_text('#!/bin/sh\nprintf \'%s\\0\' show "$@" END >> "$LOG"\n')
    (directory / "show").chmod(0o755)
    (directory / "a").touch()
    log = directory / "log"

    def run(command):
        for shell in (require_program("bash"), require_program("dash")):
            log.write_text("")
            environment = {"PATH": str(directory), "HOME": "/home/x", "LOG": str(log), "LC_ALL": "C.UTF-8"}
            subprocess.run([shell, "-c", command], cwd=directory, env=environment, input=b"", capture_output=True)
            yield [tuple(call.split("\0")[:-1]) for call in os.fsdecode(log.read_bytes()).split("END\0")[:-1]]

    return run


def get_allowed_argv(command):
    try:
        parsed = parse_command(command)
    except ActionRefusedError:
        return None
    return parsed.argv if CommandPattern("show *").matches(parsed) else None


def test_bash_and_dash_run_exactly_the_evaluated_argv(shells):
    compared = set()

    @settings(max_examples=900)
    @given(COMMANDS)
    def check(command):
        if (words := get_allowed_argv(command)) and command not in compared:
            compared.add(command)
            assert list(shells(command)) == [[words], [words]]

    check()
    assert len(compared) > 150


def test_script_invocations_include_every_executed_command(shells):
    compared = set()
    simple = st.sampled_from(["show", "show a", "show 'x;y'", "show 2", "'show' \\; b", "show #", "show a\\"])
    separators = st.sampled_from(
        [";", " ; ", "&&", " || ", "\n", " >/dev/null;", ">/dev/null ", " 2>&1\n", " ", " <a x;"]
    )

    @settings(max_examples=250)
    @given(st.lists(st.tuples(simple, separators).map("".join), min_size=1, max_size=3).map("".join), simple)
    def check(start, last):
        try:
            parsed = parse_command(start + last)
        except ActionRefusedError:
            return
        if parsed.invocations is not None and parsed.argv is None:
            compared.add(start + last)
            for calls in shells(start + last):
                assert set(calls) <= set(parsed.invocations)

    check()
    assert len(compared) > 20


@given(st.lists(st.text(st.characters(min_codepoint=32, exclude_categories=["Cs", "Cc"])), max_size=5))
def test_shlex_quoted_command_is_plain(words):
    assert split_command(shlex.join(["show", *words])) == ("show", *words)


@pytest.mark.parametrize(
    "text",
    [
        "A=b c",
        "if a",
        "time a",
        "-c a",
        "%1",
        "a ~",
        "a b=~",
        "a b:~",
        "a #b",
        "a {b,c}",
        "a 中\\;b",
        "a\nb",
        "a \\",
        "''",
    ],
)
def test_command_with_shell_syntax_is_not_plain(text):
    assert split_command(text) is None
