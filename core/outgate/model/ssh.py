"""An SSH rule."""

from typing import Annotated, Any

from msgspec import field

from outgate.model.base import Model, Name, doc
from outgate.model.rule import GitSpec, RuleSpec


class SftpSpec(Model, frozen=True):
    read: Annotated[tuple[str, ...], doc("Absolute paths that may be read or listed, such as /var/log/**.")] = ()
    write: Annotated[tuple[str, ...], doc("Absolute paths that may be created, changed or removed.")] = ()


class JumpHost(Model, frozen=True):
    host: Annotated[str, doc("The jump host, as name or name:port.")]
    user: Annotated[str, doc("The account on the jump host.")]
    credential: Annotated[Name | None, doc("The key, password or certificate for the jump host.")] = None
    host_keys: Annotated[tuple[str, ...], doc("The jump host's public keys, each as TYPE BASE64.")] = ()
    host_cas: Annotated[tuple[str, ...], doc("Public keys of CAs that may certify the jump host's key.")] = field(
        default=(), name="hostCAs"
    )


class SshRule(RuleSpec, frozen=True, kw_only=True):
    preset: Annotated[str | None, doc("A set of command patterns: linux-read.")] = None
    with_: Annotated[dict[str, Any] | None, doc("The preset's parameters.")] = field(default=None, name="with")
    jump: Annotated[JumpHost | None, doc("A server through which the sidecar reaches the rule's hosts.")] = None
    users: Annotated[tuple[str, ...], doc("Accounts on the server. Default on a deny rule: all.")] = ()
    credential: Annotated[Name | None, doc("The key, password or certificate to log in with.")] = None
    host_keys: Annotated[tuple[str, ...], doc("The server's public keys, each as TYPE BASE64.")] = ()
    host_cas: Annotated[tuple[str, ...], doc("Public keys of CAs that may certify the server's key.")] = field(
        default=(), name="hostCAs"
    )
    commands: Annotated[
        tuple[str, ...],
        doc("Commands, matched as words. * is a word, or the rest when last, but no option. [a|b] is optional."),
    ] = ()
    any_command: Annotated[bool, doc("Permit any shell text, and interactive shells.")] = False
    stdin: Annotated[bool, doc("Pass standard input to the command.")] = False
    pty: Annotated[bool, doc("Permit a terminal.")] = False
    env: Annotated[tuple[str, ...], doc("Variables to pass, such as LANG or LC_*. Others are dropped.")] = ()
    sftp: Annotated[SftpSpec | None, doc("Permit sftp, and scp over it, by path.")] = None
    forward: Annotated[tuple[str, ...], doc("Destinations of ssh -L and -W, each as host:port.")] = ()
    git: Annotated[GitSpec | None, doc("Match git by repository and ref.")] = None

    @property
    def writes_without_commands(self) -> bool:
        """Whether the rule may permit a change by other means than a command."""
        return bool(self.forward or self.git or (self.sftp and self.sftp.write))
