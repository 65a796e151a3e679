"""Builds SSH actions from command lines, test files, records and rules, and drafts rules for them."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product

import msgspec

from outgate.action import Action, Destination
from outgate.authoring import actions
from outgate.authoring.cases import CaseStep
from outgate.authoring.reconstruction import GitFacts, MissingData, RecordedAction
from outgate.protocols.authoring import (
    DrillInput,
    ExplainOptions,
    HostUsage,
    ProtocolAuthoring,
    StepKind,
    SuggestedRule,
    fill_wildcards,
    generate_git_actions,
    split_words,
)
from outgate.protocols.base import Facts
from outgate.protocols.ssh import tokenizer
from outgate.protocols.ssh.action import SFTP_SESSION, AccessMode, SftpAction, SshAction, create_path_access
from outgate.protocols.ssh.git_commands import get_git_service
from outgate.protocols.ssh.rule import CompiledSshRule

_SSH_TARGET = re.compile(r"ssh (\S+) (.*)", re.DOTALL)


class _SshFacts(GitFacts):
    ssh: str = ""
    stdin: bool = False
    pty: bool = False
    token: bool = False
    to: str = ""
    operation: str = ""
    uses: list[tuple[AccessMode, str]] = []  # noqa: RUF012


def _rebuild_ssh_action(account: str, request: str, facts: _SshFacts, missing_data: set[MissingData]) -> Action:
    # Bytes that are not UTF-8 are recorded as escapes.
    if "\\udc" in request:
        missing_data.add(MissingData.TARGET)
    if facts.token:
        missing_data.add(MissingData.TOKEN)
    if facts.ssh == "forward":
        return actions.build_forward(account, facts.to)
    if facts.ssh == "sftp":
        accesses = tuple(create_path_access(*recorded_access) for recorded_access in facts.uses)
        return SftpAction(*actions.parse_login(account), facts.operation, accesses or (SFTP_SESSION,))
    if facts.git == "unkept":
        missing_data.add(MissingData.BODY)
    line = None if facts.ssh == "shell" else request
    return SshAction(
        *actions.parse_login(account), line, facts.stdin, facts.pty, push=facts.push if facts.git else None
    )


def _build_command(step: CaseStep) -> Action:
    account, *line = (step.ssh or "").strip().split(None, 1) or [""]
    return actions.build_command(account, line[0] if line else None, stdin=step.stdin, pty=step.pty)


@dataclass
class _SshHostUsage(HostUsage):
    commands_by_user: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))

    def add_action(self, recorded: RecordedAction) -> None:
        action = recorded.action
        if MissingData.TARGET in recorded.missing_data:
            raise ValueError(MissingData.TARGET)
        if (
            not isinstance(action, SshAction)
            or not (argv := tokenizer.split_command(action.command or ""))
            or get_git_service(argv)
        ):
            raise ValueError("only plain commands are suggested; this needs anyCommand, git, sftp or forward")
        self.commands_by_user[action.user].add(shlex.join(argv))

    def suggest_rules(self, destination: Destination, omitted: dict[str, str]) -> Iterator[SuggestedRule]:
        hosts = [destination.authority]
        for user, commands in sorted(self.commands_by_user.items()):
            rule = {"name": "ssh", "hosts": hosts, "users": [user], "commands": sorted(commands), "class": "write"}
            yield SuggestedRule(
                "ssh", rule, ["Add hostKeys and a credential, and stdin or pty if needed."], complete=False
            )


class SshAuthoring(ProtocolAuthoring[CompiledSshRule]):
    syntax = "ssh USER@HOST COMMAND"

    def parse_arguments(self, arguments: Sequence[str], options: ExplainOptions) -> Action:
        return actions.build_command(
            arguments[1], " ".join(arguments[2:]) or None, stdin=options.stdin, pty=options.pty
        )

    def get_step_kinds(self) -> Mapping[str, StepKind]:
        return {
            "ssh": StepKind(_build_command, "USER@HOST COMMAND", ("stdin", "pty")),
            "sftp": StepKind(
                lambda step: actions.build_file_access(*split_words(step.sftp, 3)), "USER@HOST read|write PATH"
            ),
            "forward": StepKind(
                lambda step: actions.build_forward(*split_words(step.forward, 2)), "USER@HOST HOST:PORT"
            ),
        }

    def rebuild_action(self, target: str, facts: Facts, missing_data: set[MissingData]) -> Action | None:
        match = _SSH_TARGET.fullmatch(target) if facts.get("ssh") else None
        return (
            _rebuild_ssh_action(match[1], match[2], msgspec.convert(facts, _SshFacts), missing_data) if match else None
        )

    def create_host_usage(self) -> HostUsage:
        return _SshHostUsage()

    def generate_actions(
        self, rule: CompiledSshRule, destination: Destination, drill_input: DrillInput
    ) -> Iterator[Action]:
        spec, address, read = rule.spec, drill_input.address, drill_input.read
        account = f"{fill_wildcards(spec.users[0])}@{destination.authority}"
        lines = [
            " ".join([tokenizer.join_words([word.text for word in pattern.words]), *["*"] * pattern.open_ended])
            for pattern in rule.patterns
        ]
        for word, line in product((address or "drill", "drill"), lines or ["echo *"] * spec.any_command):
            yield actions.build_command(
                account, fill_wildcards(" ".join(word if token == "*" else token for token in line.split(" ")))
            )
        if spec.git:
            yield from generate_git_actions(spec.git, f"ssh://{account}/", read)
        for mode in ("read", "write") if read else ("write", "read"):
            yield from (
                actions.build_file_access(account, mode, fill_wildcards(path)) for path in getattr(spec.sftp, mode, ())
            )
        yield from (
            actions.build_forward(account, fill_wildcards(target)) for target in spec.forward if "/" not in target
        )
