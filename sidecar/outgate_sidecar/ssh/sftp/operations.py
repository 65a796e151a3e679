"""The access mode that each sftp request needs on its paths or handle. An unlisted request is refused."""

import stat
from typing import NamedTuple

from asyncssh.packet import SSHPacket

from outgate.protocols.ssh.action import AccessMode
from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.ssh.sftp.packets import PacketType, read_file_mode

LIMITS_EXTENSION = b"limits@openssh.com"
RENAME = "rename"

_SSH_FXF_READ, _SSH_FXF_WRITE = 1, 2


class SftpOperation(NamedTuple):
    name: str
    access_mode: AccessMode
    follows_symlinks: bool = False
    sets_permissions: bool = False


# The key is a packet type, or the name of an extension.
PATH_OPERATIONS: dict[int | bytes, SftpOperation] = {
    PacketType.OPEN: SftpOperation("open", AccessMode.READ, follows_symlinks=True, sets_permissions=True),
    PacketType.OPENDIR: SftpOperation("list", AccessMode.READ, follows_symlinks=True),
    PacketType.STAT: SftpOperation("stat", AccessMode.LOOK_UP, follows_symlinks=True),
    PacketType.LSTAT: SftpOperation("lstat", AccessMode.LOOK_UP),
    PacketType.READLINK: SftpOperation("readlink", AccessMode.LOOK_UP),
    PacketType.SETSTAT: SftpOperation("setstat", AccessMode.WRITE, follows_symlinks=True, sets_permissions=True),
    PacketType.MKDIR: SftpOperation("mkdir", AccessMode.WRITE, sets_permissions=True),
    PacketType.REMOVE: SftpOperation("remove", AccessMode.WRITE),
    PacketType.RMDIR: SftpOperation("rmdir", AccessMode.WRITE),
    PacketType.RENAME: SftpOperation(RENAME, AccessMode.WRITE),
    b"posix-rename@openssh.com": SftpOperation(RENAME, AccessMode.WRITE),
    b"statvfs@openssh.com": SftpOperation("statvfs", AccessMode.LOOK_UP, follows_symlinks=True),
}
HANDLE_OPERATIONS: dict[int | bytes, SftpOperation] = {
    PacketType.READ: SftpOperation("read", AccessMode.READ),
    PacketType.READDIR: SftpOperation("list", AccessMode.READ),
    PacketType.WRITE: SftpOperation("write", AccessMode.WRITE),
    PacketType.FSETSTAT: SftpOperation("setstat", AccessMode.WRITE, sets_permissions=True),
    PacketType.FSTAT: SftpOperation("stat", AccessMode.LOOK_UP),
    PacketType.CLOSE: SftpOperation("close", AccessMode.LOOK_UP),
    b"fsync@openssh.com": SftpOperation("fsync", AccessMode.WRITE),
}
EXTENSIONS = {LIMITS_EXTENSION, *PATH_OPERATIONS, *HANDLE_OPERATIONS}


def get_open_access_modes(flags: int) -> list[AccessMode]:
    """Map OPEN `flags` to access modes. Servers default to reading, and honour CREAT and TRUNC without WRITE."""
    is_read = flags & _SSH_FXF_READ or not flags & _SSH_FXF_WRITE
    return [
        access_mode
        for access_mode, is_requested in ((AccessMode.READ, is_read), (AccessMode.WRITE, flags & ~_SSH_FXF_READ))
        if is_requested
    ]


def check_permissions(attributes: SSHPacket) -> None:
    if (read_file_mode(attributes) or 0) & (stat.S_ISUID | stat.S_ISGID):
        raise ActionRefusedError(Reason.NO_RULE, "No rule can permit setting the setuid or setgid bit over sftp.")
