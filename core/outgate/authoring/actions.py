"""Builders of the actions that a frontend would create, from user input. Invalid input raises `ValueError`."""

import json
import re
import shlex
from collections.abc import Iterable, Sequence
from typing import Any
from urllib.parse import quote

from msgspec.structs import replace

from outgate.action import Action, Destination, Scheme
from outgate.git import pktline
from outgate.git.push import Push, RefUpdate
from outgate.policy.hosts import parse_destination
from outgate.protocols.http.action import HttpAction
from outgate.protocols.ssh import tokenizer
from outgate.protocols.ssh.action import AccessMode, ForwardAction, SftpAction, SshAction, create_path_access
from outgate.protocols.ssh.git_commands import RECEIVE_PACK, get_git_service
from outgate.task import TOKEN_HEADER

OLD_COMMIT, NEW_COMMIT, ZERO_COMMIT = "1" * 40, "2" * 40, "0" * 40

_URL = re.compile(r"(?:(?P<scheme>[A-Za-z]+)://)?(?P<authority>[^/?#]*)(?P<target>[^#]*).*", re.DOTALL)
_SCHEMES: dict[str, Scheme] = {"https": "https", "wss": "https", "http": "http", "ws": "http"}
_GIT_OVER_SSH = re.compile(r"ssh://(?P<login>[^/]+)(?P<path>/.*)|(?P<short>[^/:@]+@[^/:]+):(?P<relative>.+)")


def _encode_text(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def build_request(method: str, url: str, fields: Iterable[tuple[str, str]] = (), body: bytes = b"") -> HttpAction:
    """Build an HTTP request. The scheme defaults to HTTPS, and the Content-Type of `body` to JSON."""
    match = _URL.fullmatch(url)
    scheme = ((match and match["scheme"]) or "https").lower()
    if not match or scheme not in _SCHEMES or not re.fullmatch("[A-Za-z-]+", method):
        raise ValueError(f'"{method} {url}" is not an HTTP request')
    headers: dict[bytes, bytes] = {}
    for text, value in fields:
        name = _encode_text(text.strip().lower())
        headers[name] = b", ".join(filter(None, [headers.get(name), _encode_text(value.strip())]))
    if body:
        headers.setdefault(b"content-type", b"application/json")
        headers.setdefault(b"content-length", b"%d" % len(body))
    target = quote(_encode_text("/" + match["target"].removeprefix("/")), safe=bytes(range(0x21, 0x7F)))
    upgrade = scheme.startswith("ws") or b"upgrade" in headers
    request_destination = parse_destination(_SCHEMES[scheme], match["authority"])
    return HttpAction(request_destination, method.upper(), target, headers, body, upgrade=upgrade)


def attach_token(action: Action, token: str) -> Action:
    """Add the task token header to an HTTP action. Return any other action unchanged."""
    if not isinstance(action, HttpAction):
        return action
    return replace(action, headers=action.headers | {TOKEN_HEADER: token.encode()})


def build_connection(authority: str) -> Action:
    return Action(parse_destination("tcp", authority.removeprefix("tcp://")))


def parse_login(text: str) -> tuple[Destination, str]:
    user, _, authority = text.rpartition("@")
    if not user:
        raise ValueError(f'"{text}" names no user')
    return parse_destination("ssh", authority), user


def build_command(account: str, line: str | None, *, stdin: bool = False, pty: bool = False) -> SshAction:
    """Build an SSH command, or a shell if `line` is None. A shell and a git service always have stdin."""
    return SshAction(
        *parse_login(account), line, stdin or line is None or bool(get_git_service(tokenizer.split_command(line))), pty
    )


def build_file_access(account: str, use: str, path: str) -> SftpAction:
    if use not in (AccessMode.READ, AccessMode.WRITE) or not path.startswith("/"):
        raise ValueError(f'"{use} {path}" is not a read or a write of an absolute path')
    return SftpAction(*parse_login(account), "open", (create_path_access(AccessMode(use), path),))


def build_forward(account: str, authority: str) -> ForwardAction:
    return ForwardAction(*parse_login(account), parse_destination("tcp", authority))


def build_ref_update(ref: str, *, creates: bool = False, deletes: bool = False) -> RefUpdate:
    return RefUpdate(ref, ZERO_COMMIT if creates else OLD_COMMIT, ZERO_COMMIT if deletes else NEW_COMMIT)


def build_git_action(url: str, push: Push | None, fields: Iterable[tuple[str, str]] = ()) -> Action:
    """Build the action that transfers the data of `push`, or of a fetch, over the transport of `url`."""
    name = RECEIVE_PACK if push else "git-upload-pack"
    if match := _GIT_OVER_SSH.fullmatch(url):
        line = f"{name} {shlex.quote(match['path'] or match['relative'])}"
        return SshAction(*parse_login(match["login"] or match["short"]), line, stdin=True, push=push)
    headers = [*fields, ("content-type", f"application/x-{name}-request")]
    return build_request(
        "POST", f"{url.rstrip('/')}/{name}", headers, encode_push_body(push) if push else encode_git_command("fetch")
    )


def encode_git_command(name: str) -> bytes:
    return pktline.encode_line(f"command={name}\n".encode()) + pktline.FLUSH


def encode_push_body(push: Push) -> bytes:
    """Encode the ref updates and push options that precede the packfile."""
    lines = [f"{item.old} {item.new} {item.ref}" for item in push.updates]
    if lines and push.options:
        lines[0] += "\0push-options"
    sections = (lines, push.options) if push.options else (lines,)
    return b"".join(
        b"".join(pktline.encode_line(_encode_text(line)) for line in item) + pktline.FLUSH for item in sections
    )


def encode_mcp_body(calls: Sequence[tuple[str, dict[str, Any]]]) -> bytes:
    """Encode `(method, params)` pairs as one JSON-RPC request, or as a batch."""
    messages = [{"jsonrpc": "2.0", "id": 1, "method": method, "params": params} for method, params in calls]
    return json.dumps(messages if len(messages) > 1 else messages[0]).encode()
