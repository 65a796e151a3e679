"""A compiled `sftp` block.

Reference: SSH and git / sftp requests

| Request | Needs |
|---|---|
| Download, list | `read` |
| Upload, `mkdir`, remove, `chmod`, times | `write` |
| `stat` | `read` or `write` on the path, or on something below it |
| Rename a plain file | `write` on both names, and `read` on the old one if the new one is readable |
| Rename anything else, make a link, set setuid or setgid, copy on the server | Never permitted |

The sidecar resolves symbolic links. Both the spelled and the resolved path must be permitted, and the server is sent
the second; another process on the server can still swap a link in between. All rules of one sftp session must have the
same credential. Only version 3 of sftp passes.
"""

import re
from collections.abc import Iterable

from outgate.action import ActionPart
from outgate.model.ssh import SftpSpec
from outgate.policy.findings import FindingCollector
from outgate.policy.globs import DECODED_SLASH, translate_glob, validate_glob
from outgate.protocols.ssh.action import AccessMode, PathAccess


def _parse_path_pattern(text: str) -> str:
    if not text.startswith("/"):
        raise ValueError(f'"{text}" is not an absolute path; write it from the root, as in /home/deploy/**')
    if text != "/" and {"", ".", ".."} & set(text.split("/")[1:]):
        raise ValueError(f'"{text}" has an empty or dot segment; write /dir/** for a directory and all that it holds')
    if "{task." in text:
        raise ValueError(f'"{text}" has a task parameter, which sftp paths do not take; write * or a name')
    return validate_glob(text)


def _add_parent_directories(globs: Iterable[str]) -> list[str]:
    return ["/".join(glob.split("/")[:end]) or "/" for glob in globs for end in range(1, glob.count("/") + 2)]


class SftpAccess:
    def __init__(self, spec: SftpSpec, denies: bool, report: FindingCollector) -> None:
        read = report.for_field("read").parse_items(spec.read, _parse_path_pattern)
        write = report.for_field("write").parse_items(spec.write, _parse_path_pattern)
        if not spec.read and not spec.write:
            report.add_error("this names no path; list some under read or write, such as /var/log/**")
        self._denies = denies
        # Clients stat a target and its parent directories before they read or write it.
        look_up = read if denies else _add_parent_directories([*read, *write])
        self._paths = {
            mode: re.compile("|".join(map(translate_glob, globs)) or "(?!)", re.IGNORECASE if denies else 0)
            for mode, globs in ((AccessMode.READ, read), (AccessMode.WRITE, write), (AccessMode.LOOK_UP, look_up))
        }

    def matches(self, part: ActionPart | None) -> bool:
        if not isinstance(part, PathAccess):
            return False
        if part.path is None:
            return not self._denies
        if DECODED_SLASH in part.path:
            return self._denies
        return self._paths[part.mode].fullmatch(part.path) is not None
