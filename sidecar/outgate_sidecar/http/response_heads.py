"""Normalizes an HTTP/1.1 response head that llhttp rejects, and that RFC 9112 lets a proxy repair."""

import re

from outgate_sidecar.http.streams import format_header_block

HEAD_END = re.compile(rb"\n\r?\n")


def normalize_head(head: bytes) -> bytes:
    """Repair bare LF, folded lines, whitespace before a colon and redundant lengths. llhttp validates the result."""
    status_line, *lines = (line.removesuffix(b"\r") for line in head.split(b"\n"))
    folded_fields: list[list[bytes]] = []
    for line in lines:
        if folded_fields and line.startswith((b" ", b"\t")):
            folded_fields[-1].append(line.strip(b" \t"))
        else:
            folded_fields.append([line])
    fields = []
    lengths: dict[bytes, bytes] = {}
    for parts in folded_fields:
        name, colon, value = b" ".join(parts).partition(b":")
        name = name.rstrip(b" \t") if colon else b""
        if name.lower() == b"content-length":
            lengths |= {length.strip(): name for length in value.split(b",")}
        else:
            fields.append((name, value.strip(b" \t")))
    # RFC 9112, 6.3: Transfer-Encoding overrides Content-Length. Lengths that differ remain an error.
    if not any(name.lower() == b"transfer-encoding" for name, _ in fields):
        fields += [(name, length) for length, name in lengths.items()]
    return status_line + format_header_block(fields) + b"\r\n\r\n"
