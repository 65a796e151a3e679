"""The actions of an SSH connection: each channel, and each file operation of an sftp channel."""

from collections.abc import Iterator
from enum import StrEnum
from typing import ClassVar

from outgate.action import UNINSPECTED_STREAM_NOTE, Action, ActionPart, Destination
from outgate.git.push import Push
from outgate.git.report import PushReport


class BaseSshAction(Action):
    """The base class of SSH actions. `user` is the account on the server."""

    protocol: ClassVar[str] = "ssh"

    user: str

    def format_request(self) -> str:
        raise NotImplementedError

    def format_summary(self) -> str:
        return f"ssh {self.user}@{self.destination.authority} {self.format_request()}"

    def get_details(self) -> list[tuple[str, str]]:
        return [("host", self.destination.host), ("port", str(self.destination.port)), ("user", self.user)]

    def get_identity_fields(self) -> Iterator[bytes]:
        for name, value in self.get_details():
            yield name.encode()
            yield value.encode(errors="backslashreplace")


class SshAction(BaseSshAction):
    """A command, or an interactive shell if `command` is None. `push` is the parsed input of git-receive-pack.

    SSH has no field for a task token. Only a command sent through the MCP server has one, in `task`.
    """

    command: str | None
    stdin: bool = False
    pty: bool = False
    env: tuple[tuple[str, str], ...] = ()
    push: Push | None = None
    task: str = ""
    push_report: PushReport | None = None

    @property
    def token(self) -> str:
        return self.task

    def get_identity_fields(self) -> Iterator[bytes]:
        yield from super().get_identity_fields()
        yield self.task.encode()

    def get_outbound_text(self) -> bytes:
        variables = (f"{name}={value}" for name, value in self.env)
        texts = [self.format_full_target(), *variables, *(self.push.options if self.push else ())]
        return "\n".join(texts).encode(errors="backslashreplace")

    @property
    def duplex(self) -> bool:
        return self.stdin and self.push is None

    def format_request(self) -> str:
        return "(interactive shell)" if self.command is None else self.command

    def get_details(self) -> list[tuple[str, str]]:
        details = super().get_details()
        if self.command is None:
            details.append(("shell", "interactive: whatever the agent types will run, and be recorded"))
        else:
            details.append(("command", self.command))
        if self.push:
            details += [("update", str(update)) for update in self.push.updates]
            details += [("push option", option) for option in self.push.options]
        elif self.stdin and self.command is not None:
            details.append(("stdin", "the agent may send the command any input, which is not shown here"))
        if self.pty:
            details.append(("terminal", "yes"))
        return details + [(f"env {name}", value) for name, value in self.env]


class AccessMode(StrEnum):
    LOOK_UP = "look up"
    READ = "read"
    WRITE = "write"


class PathAccess(ActionPart, frozen=True, kw_only=True):
    """One access to an absolute path, or the start of an sftp session if `path` is None."""

    mode: AccessMode
    path: str | None


def create_path_access(mode: AccessMode, path: str) -> PathAccess:
    return PathAccess(
        summary=f"{mode} {path}",
        read=mode is AccessMode.READ,
        preliminary=mode is AccessMode.LOOK_UP,
        mode=mode,
        path=path,
    )


SFTP_SESSION = PathAccess(summary="an sftp session", preliminary=True, mode=AccessMode.LOOK_UP, path=None)


class SftpAction(BaseSshAction):
    """The start of an sftp session, or one operation in a session that logged in with `credential`."""

    operation: str = "session"
    accesses: tuple[PathAccess, ...] = (SFTP_SESSION,)
    credential: str | None = None

    @property
    def duplex(self) -> bool:
        return False

    def format_request(self) -> str:
        paths = dict.fromkeys(access.path for access in self.accesses if access.path)
        return " ".join([f"(sftp {self.operation})", *paths])

    def get_details(self) -> list[tuple[str, str]]:
        paths = [(access.mode.value, access.path) for access in self.accesses if access.path]
        return [*super().get_details(), ("sftp", self.operation), *paths]


class ForwardAction(BaseSshAction):
    """A TCP connection that the server makes for the client."""

    target: Destination

    def format_request(self) -> str:
        return f"(forward to {self.target.authority})"

    def get_forwarded_host(self) -> str | None:
        return self.target.host

    def get_details(self) -> list[tuple[str, str]]:
        return [*super().get_details(), ("forward to", self.target.authority), ("data", UNINSPECTED_STREAM_NOTE)]
