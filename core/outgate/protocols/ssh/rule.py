"""A compiled SSH rule.

Reference: SSH and git / SSH deny rules

A deny rule with only `hosts`, and perhaps `users`, denies everything there. Otherwise each of `commands`, `anyCommand`,
`stdin`, `pty`, `sftp`, `forward` and `git` denies on its own.

Its `commands` match under any directory, with more words between or after, behind launchers such as `sudo` and `env`,
and anywhere in a list or pipeline. It also denies what it cannot analyse: any other script, an interactive shell, and
programs such as `sh`, `eval` and `xargs`. An approve rule protects its commands in the same way from a later rule that
would allow them: such a command is refused with `ambiguous`.
"""

import re
from base64 import b64decode
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import cached_property, partial
from typing import Any

from msgspec.structs import replace

from outgate.action import ActionPart, Destination
from outgate.git.access import GitAccess
from outgate.model.base import Effect
from outgate.model.ssh import JumpHost, SshRule
from outgate.policy.findings import FindingCollector
from outgate.policy.hosts import parse_destination, parse_host_pattern
from outgate.policy.rules import CompileContext, Rule, Stage
from outgate.protocols.ssh.action import SFTP_SESSION, ForwardAction, SftpAction, SshAction
from outgate.protocols.ssh.commands import ParsedCommand, parse_command
from outgate.protocols.ssh.git_commands import get_git_service, parse_command_parts
from outgate.protocols.ssh.patterns import CommandPattern, suggest_pattern
from outgate.protocols.ssh.sftp import SftpAccess
from outgate.protocols.ssh.tokenizer import WILDCARD, join_words
from outgate.reasons import ActionRefusedError, Reason
from outgate.state import State

USER_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.@$+-]{0,127}")

_PUBLIC_KEY = re.compile(r"(ssh-ed25519|ssh-rsa|ecdsa-sha2-nistp(?:256|384|521)) +([A-Za-z0-9+/]+=*)(?: .*)?")
_MAX_QUOTED_LENGTH = 512
_GIT_PROTOCOLS = frozenset(("GIT_PROTOCOL", f"version={version}") for version in range(3))
_GIT_SERVICE_NAME = re.compile(r"(?:receive|upload)-(?:pack|archive)|lfs-(?:transfer|authenticate)")


def _validate_user(text: str) -> str:
    if not USER_NAME.fullmatch(text):
        raise ValueError(f'"{text}" is not a user name; list each account by its name')
    return text


def _parse_public_key(text: str) -> str:
    match = _PUBLIC_KEY.fullmatch(text.strip())
    if not match or len(match[2]) % 4 or not b64decode(match[2])[4:].startswith(match[1].encode()):
        raise ValueError(
            f'"{text[:60]}" is not a public key; write TYPE BASE64, as `ssh-keyscan HOST` prints after the host name'
        )
    return f"{match[1]} {match[2]}"


def _validate_variable(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*\*?", text):
        raise ValueError(f'"{text}" is not a variable\'s name; write a name or a prefix, as in LANG or LC_*')
    return text


class SshLoginRule(Rule):
    """The credential with which to log in to a server, and the keys with which to verify it."""

    def __init__(self, spec: SshRule, context: CompileContext, report: FindingCollector, permits: str | None) -> None:
        super().__init__(spec, "ssh", context, report, credential=spec.credential, permits=permits)
        self.spec = spec
        self.host_keys = report.for_field("hostKeys").parse_items(spec.host_keys, _parse_public_key)
        self.host_cas = report.for_field("hostCAs").parse_items(spec.host_cas, _parse_public_key)
        if not (spec.host_keys or spec.host_cas or self.denies):
            report.for_field("hostKeys").add_error(
                f'rule "{spec.name}" cannot verify its server; add hostKeys (see ssh-keyscan) or hostCAs'
            )


class CompiledJumpHost(SshLoginRule):
    """The login to a rule's jump host. It is in no rule table, so it permits the agent nothing on that host."""

    def __init__(self, rule: SshRule, jump: JumpHost, context: CompileContext, report: FindingCollector) -> None:
        self.user = jump.user
        self.destination = Destination("ssh", "invalid", 22)
        try:
            self.destination = parse_destination("ssh", jump.host)
        except ValueError as error:
            report.for_field("host").add_error(f"{error}; write one name or address, as in bastion.example.com:22")
        if not USER_NAME.fullmatch(jump.user):
            report.for_field("user").add_error(f'"{jump.user}" is not a user name; write the account on the jump host')
        spec = SshRule(
            name=rule.name,
            hosts=(self.destination.authority,),
            users=(jump.user,),
            forward=rule.hosts,
            credential=jump.credential,
            host_keys=jump.host_keys,
            host_cas=jump.host_cas,
        )
        super().__init__(spec, context, report, None)
        if self.credential and self.credential.settings.protocol != "ssh":
            report.for_field("credential").add_error(f'"{jump.credential}" is not for SSH; name a key or a password')


class CompiledSshRule(SshLoginRule):
    def __init__(self, spec: SshRule, context: CompileContext, report: FindingCollector) -> None:
        denies = spec.effect is Effect.DENY
        self.spec = spec
        self.jump = CompiledJumpHost(spec, spec.jump, context, report.for_field("jump")) if spec.jump else None
        self._users = report.for_field("users").parse_items(spec.users, _validate_user)
        self.patterns = report.for_field("commands").parse_items(spec.commands, CommandPattern)
        self._env = report.for_field("env").parse_items(spec.env, _validate_variable)
        self._forward = report.for_field("forward").parse_items(
            spec.forward, partial(parse_host_pattern, scheme="tcp", denies=denies)
        )
        self._sftp = SftpAccess(spec.sftp, denies, report.for_field("sftp")) if spec.sftp else None
        self._git = GitAccess(spec.git, denies, report.for_field("git")) if spec.git else None
        self._has_commands = bool(spec.commands or spec.any_command)
        self._is_unconditional = not (
            self._has_commands or spec.sftp or spec.git or spec.forward or spec.stdin or spec.pty
        )
        super().__init__(spec, context, report, self._describe_permissions())
        (self._validate_deny_rule if denies else self._validate_permitting_rule)(report)

    def _describe_permissions(self) -> str | None:
        if self._has_commands or self.spec.forward:
            return "commands" if self._has_commands else "forwarding"
        if self.spec.sftp and self.spec.sftp.write:
            return "writing files"
        return self._git.permits if self._git else None

    def _validate_deny_rule(self, report: FindingCollector) -> None:
        spec = self.spec
        for index, pattern in enumerate(self.patterns):
            if pattern.has_groups:
                report.for_field("commands", index).add_error(
                    f'rule "{spec.name}" denies, and a group in [ ] is optional; write one pattern for each alternative'
                )
        unused_fields = {"hostKeys": spec.host_keys, "hostCAs": spec.host_cas, "env": spec.env, "jump": spec.jump}
        for field, value in unused_fields.items():
            if value:
                report.for_field(field).add_error(f'rule "{spec.name}" denies, so {field} has no effect; remove it')

    def _validate_permitting_rule(self, report: FindingCollector) -> None:
        spec, rule = self.spec, f'rule "{self.spec.name}"'
        if not spec.users:
            report.for_field("users").add_error(f"{rule} names no user; add the account to log in as, such as deploy")
        if self.jump and self.jump.credential:
            # The gate holds, and Vault's seal aborts, an action by the credential of the rule itself.
            if spec.credential is None:
                report.for_field("credential").add_error(f"{rule} has a jump host; add the target's credential too")
            if self.jump.credential.approval == "everyUse" and spec.effect is not Effect.APPROVE:
                report.for_field("jump", "credential").add_error(
                    f'each use of "{self.jump.credential.name}" needs approval; set effect: approve on {rule}'
                )
        if not (self._has_commands or spec.sftp or spec.git or spec.forward):
            report.add_error(f"{rule} permits nothing; add commands, anyCommand, sftp, git or forward")
        if spec.commands and spec.any_command:
            report.for_field("commands").add_error(
                f"{rule} has anyCommand: true, so its commands limit nothing; remove one"
            )
        for field in ("stdin", "pty", "env"):
            if getattr(spec, field) and not self._has_commands:
                report.for_field(field).add_error(
                    f"{rule} runs no command, so {field} has no effect; add commands or remove it"
                )
        if any(target.host == "*" for target in self._forward):
            report.for_field("forward").add_error(f"{rule} would reach whatever the server can; replace * with hosts")
        for index, pattern in enumerate(self.patterns):
            texts = [word.text for word in pattern.words]
            if texts[:2] == ["rsync", "--server"] and WILDCARD in texts[2:] and not pattern.open_ended:
                report.for_field("commands", index).add_warning(
                    "rsync's options can reach files outside the path named here; "
                    "spell them out, or confine the account with rrsync"
                )

    @property
    def matches_all(self) -> bool:
        return self.denies and self._is_unconditional and not self._users

    @cached_property
    def inspects_content(self) -> bool:
        return bool(self._git or self._sftp or (self.denies and self.patterns))

    @property
    def is_typed(self) -> bool:
        """Always true: git-upload-pack is a read under any rule that permits it."""
        return True

    def get_variants(self, action: Any) -> Sequence[ParsedCommand | None]:
        if not USER_NAME.fullmatch(action.user):
            raise ActionRefusedError(Reason.MALFORMED, f"{action.user[:128]!a} is not a user name.")
        return (parse_command(action.command) if isinstance(action, SshAction) else None,)

    def split_stages(self, action: Any, variant: Any) -> Sequence[Stage]:
        # Only the first command reads the agent's input.
        return [
            Stage(join_words(stage.words), replace(action, stdin=False) if index else action, stage)
            for index, stage in enumerate(variant.stages if variant else ())
        ]

    @property
    def connection_key(self) -> object:
        return self.credential, self.spec.jump

    def matches_target(self, action: Any, variant: Any, state: State) -> bool:
        if not self._matches_user(action.user):
            return False
        if self.denies and self._is_unconditional:
            return True
        if isinstance(action, ForwardAction):
            return any(target.matches(action.target) for target in self._forward)
        if isinstance(action, SftpAction):
            return self._sftp is not None
        return self._is_git_command(action, variant) or self._matches_command(action, variant)

    def matches_target_variant(self, action: Any, variant: Any, state: State) -> bool:
        if not isinstance(action, SshAction) or not self._matches_user(action.user):
            return False
        # An unanalyzable script is refused if it could bypass an approval, but not a class or a label.
        return (variant.invocations is not None or self.effect is Effect.APPROVE) and self._may_match_command(
            action, variant
        )

    def parse_parts(self, action: Any, variant: Any) -> Sequence[ActionPart]:
        if isinstance(action, SftpAction):
            return action.accesses
        if isinstance(action, SshAction) and self._git and self._is_git_command(action, variant):
            return self._git.check_repo_variants(parse_command_parts(variant.argv, action.push))
        return ()

    def matches_part(self, action: Any, variant: Any, part: ActionPart | None, state: State) -> bool:
        if isinstance(action, ForwardAction) or (self.denies and self._is_unconditional):
            return True
        if isinstance(action, SftpAction):
            return self._matches_file_access(action, part)
        if self._git and self._is_git_command(action, variant) and self._git.matches(part):
            return True
        if self.denies and self.patterns and variant.invocations is None:
            raise ActionRefusedError(
                Reason.RULE_DENIES,
                f'Rule "{self.name}" denies some commands, and a shell or a script could run them unseen. '
                "Send plain commands, with no expansion or substitution.",
            )
        return self._matches_command(action, variant)

    def describe_mismatch(self, action: Any, variant: Any, part: ActionPart | None, state: State) -> str:
        if not self._matches_user(action.user):
            return f"is only for the users {', '.join(self._users[:8])}"
        if isinstance(action, ForwardAction):
            return f"forwards only to {', '.join(self.spec.forward[:8])}" if self._forward else "has no forward"
        if isinstance(action, SftpAction):
            return f"does not permit this: {part.summary}" if self._sftp and part else "has no sftp"
        if part and self._git:
            return f"does not permit {part.summary}"
        if not self._has_commands:
            return "permits no command"
        if not self.spec.any_command and variant.words is None:
            return (
                "lacks anyCommand: true, which a shell, list, redirection or expansion needs. Without it, a command "
                "may have pipes, 2>&1, 2>/dev/null and globs that start with a directory"
            )
        if not self._is_listed_command(variant):
            return self._describe_patterns(variant.words)
        return self._describe_missing_option(action, variant) or "does not match"

    def _describe_patterns(self, words: Sequence[str]) -> str:
        same_program = [pattern for pattern in self.patterns if pattern.words and pattern.words[0].matches(words[0])]
        listed = "; ".join(pattern.text for pattern in (same_program or self.patterns)[:8])
        listed = listed if len(listed) <= _MAX_QUOTED_LENGTH else f"{listed[:_MAX_QUOTED_LENGTH]} ..."
        cause = "A * matches no option. " if same_program and any(word.startswith("-") for word in words) else ""
        suggestion = suggest_pattern(words)
        hint = (
            f". {cause}The pattern `{suggestion}` would permit the command"
            if len(suggestion) <= _MAX_QUOTED_LENGTH
            else ""
        )
        return f"permits only: {listed}{hint}"

    def _matches_user(self, user: str) -> bool:
        if self.denies:
            return not self._users or user.lower() in map(str.lower, self._users)
        return user in self._users

    def _is_git_command(self, action: SshAction, command: ParsedCommand) -> bool:
        if self._git is None or get_git_service(command.argv) is None:
            return False
        return self.denies or (not action.pty and _GIT_PROTOCOLS.issuperset(action.env))

    def _matches_command(self, action: SshAction, command: ParsedCommand) -> bool:
        if not self.denies:
            return self._is_listed_command(command) and self._describe_missing_option(action, command) is None
        spec = self.spec
        has_input = action.command is None or (action.stdin and get_git_service(command.argv) is None)
        if spec.any_command or (spec.pty and action.pty) or (spec.stdin and has_input):
            return True
        return self._may_match_command(action, command)

    def _is_listed_command(self, command: ParsedCommand) -> bool:
        return self.spec.any_command or any(pattern.matches(command) for pattern in self.patterns)

    def _may_match_command(self, action: SshAction, command: ParsedCommand) -> bool:
        may_invoke_git = get_git_service(command.argv) is None and _GIT_SERVICE_NAME.search(action.command or "")
        return bool(self._git and may_invoke_git) or any(pattern.may_match(command) for pattern in self.patterns)

    def _describe_missing_option(self, action: SshAction, command: ParsedCommand) -> str | None:
        if action.pty and not self.spec.pty:
            return "does not set pty: true (ssh -T asks for no terminal)"
        if action.stdin and action.command is not None and not self.spec.stdin:
            return "does not set stdin: true (ssh -n sends no input)"
        if command.consumes_pipe and not (self.spec.stdin or self.spec.any_command):
            return "does not set stdin: true, which a pipe into a program that executes or stores its input needs"
        for name, value in action.env:
            for_git = (name, value) in _GIT_PROTOCOLS and get_git_service(command.argv)
            if not for_git and not any(fnmatchcase(name, pattern) for pattern in self._env):
                return f"does not list {name} under env"
        return None

    def _matches_file_access(self, action: SftpAction, part: ActionPart | None) -> bool:
        if self._sftp is None or not self._sftp.matches(part):
            return False
        if not self.denies and part != SFTP_SESSION and action.credential != self.spec.credential:
            detail = f'Rule "{self.name}" has another credential than the rule that opened this sftp session.'
            raise ActionRefusedError(Reason.AMBIGUOUS, detail)
        return True
