"""Parses the commands that precede a push's pack, and encodes a rejection report: see gitprotocol-pack(5)."""

import re
from typing import Any

import msgspec

from outgate.action import BodyNeededError
from outgate.escaping import escape_control_characters
from outgate.git import pktline
from outgate.reasons import ActionRefusedError, Reason
from outgate.records.redaction import redact_command

MAX_UPDATES = 2000
"""Limit: Refs in one git push. Beyond it, the push is refused with `too-large`."""
MAX_OPTIONS = 64
"""Limit: Options in one git push. Beyond it, the push is refused with `too-large`."""
MAX_REF_LENGTH = 1024
"""Limit: Characters in a git ref's name. Beyond it, the push is refused with `malformed`."""
MAX_HEAD_BYTES = 2**20
"""Limit: The commands before a git push's pack, or an LFS batch. At or beyond it, the action is refused with
`too-large`.
"""
MAX_RECORDED_UPDATES = 256
"""Limit: Refs recorded for one git push. Beyond it, none is recorded."""

_UPDATE = re.compile(rb"([0-9a-f]{40}|[0-9a-f]{64}) ([0-9a-f]{40}|[0-9a-f]{64}) ([^\0]+)")
_SHALLOW = re.compile(rb"shallow (?:[0-9a-f]{40}|[0-9a-f]{64})")
# See git-check-ref-format(1).
_INVALID_REF = re.compile(r"\A(?!refs/)|[\0- \x7f~^:?*\[\\]|\.\.|@\{|/[/.]|\.lock(?:/|\Z)|[/.]\Z")


class RefUpdate(msgspec.Struct, frozen=True):
    ref: str
    old: str
    new: str

    @property
    def creates(self) -> bool:
        return not self.old.strip("0")

    @property
    def deletes(self) -> bool:
        return not self.new.strip("0")

    def __str__(self) -> str:
        verb = "deleting" if self.deletes else "creating" if self.creates else "updating"
        return f"{verb} {self.ref} ({self.old} -> {self.new})"


class Push(msgspec.Struct, frozen=True):
    updates: tuple[RefUpdate, ...] = ()
    options: tuple[str, ...] = ()
    capabilities: bytes = b""
    pack_offset: int = 0


def parse_push(data: bytes, *, complete: bool) -> Push:
    """Parse the start of a request. Raise `BodyNeededError`, or `ActionRefusedError` if it is not a list of updates."""
    try:
        return _parse_commands(data[:MAX_HEAD_BYTES])
    except BodyNeededError:
        if len(data) >= MAX_HEAD_BYTES:
            raise ActionRefusedError(
                Reason.TOO_LARGE, f"The push's list of refs is over {MAX_HEAD_BYTES} bytes."
            ) from None
        if complete:
            raise ActionRefusedError(Reason.MALFORMED, "The push's list of refs is truncated.") from None
        raise
    except UnicodeDecodeError:
        raise ActionRefusedError(Reason.MALFORMED, "The push has a ref or an option that is not UTF-8.") from None


def _parse_commands(data: bytes) -> Push:
    lines, end = pktline.parse_section(data, 0)
    commands = [line for line in lines if not _SHALLOW.fullmatch(line)]
    if not commands:
        return Push()
    commands[0], _, capabilities = commands[0].partition(b"\0")
    if commands[0] == b"push-cert":
        raise ActionRefusedError(Reason.UNINSPECTABLE, "A signed push is not forwarded. Push with --no-signed.")
    options, end = pktline.parse_section(data, end) if b"push-options" in capabilities else ([], end)
    if len(commands) > MAX_UPDATES or len(options) > MAX_OPTIONS:
        raise ActionRefusedError(Reason.TOO_LARGE, f"One push may have {MAX_UPDATES} refs and {MAX_OPTIONS} options.")
    return Push(tuple(map(_parse_update, commands)), tuple(option.decode() for option in options), capabilities, end)


def _parse_update(line: bytes) -> RefUpdate:
    match = _UPDATE.fullmatch(line)
    if not match or len(match[1]) != len(match[2]):
        raise ActionRefusedError(Reason.MALFORMED, f"The push has the invalid ref update {line[:200]!r}.")
    old, new, ref = (field.decode() for field in match.groups())
    if len(ref) > MAX_REF_LENGTH or _INVALID_REF.search(ref):
        raise ActionRefusedError(Reason.MALFORMED, f"{ref[:200]!a} is not a valid ref name.")
    return RefUpdate(ref, old, new)


def format_refusal_line(refusal: ActionRefusedError) -> str:
    return escape_control_characters(f"outgate: {refusal.reason}: {refusal.detail}"[:4000])


def encode_error_line(refusal: ActionRefusedError) -> bytes:
    """Encode an ERR packet, which git prints as "remote error" wherever it expects a pkt-line."""
    return pktline.encode_line(f"ERR {format_refusal_line(refusal)}\n".encode())


def encode_rejection(push: Push, refusal: ActionRefusedError, *, explain: bool = True) -> bytes:
    """Encode a report that rejects every ref. `explain` adds the reason on band 2; SSH uses stderr instead."""
    capabilities = push.capabilities.split()
    if b"report-status" not in capabilities and b"report-status-v2" not in capabilities:
        return encode_error_line(refusal)
    has_sideband = b"side-band-64k" in capabilities
    reason = f"outgate: {refusal.reason}" if has_sideband else format_refusal_line(refusal)
    lines = ["unpack ok", *(f"ng {update.ref} {reason}" for update in push.updates)]
    report = [pktline.encode_line(f"{line}\n".encode()) for line in lines] + [pktline.FLUSH]
    if not has_sideband:
        return b"".join(report)
    bands = [f"\2{format_refusal_line(refusal)}\n".encode()] if explain else []
    bands += [b"\1" + line for line in report]
    return b"".join(map(pktline.encode_line, bands)) + pktline.FLUSH


def extract_push_facts(push: Push) -> dict[str, Any]:
    """Return the attributes of `push` to record, with secrets redacted."""
    if len(push.updates) > MAX_RECORDED_UPDATES or sum(map(len, push.options)) > 4096:
        return {"git": "unkept"}
    updates = [[redact_command(update.ref), update.old, update.new] for update in push.updates]
    return {"git": "push", "updates": updates, "options": list(map(redact_command, push.options))}
