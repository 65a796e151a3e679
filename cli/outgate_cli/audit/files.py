"""Loading of key files and export files."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

import click
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from outgate.records.export_format import TrustedKeys
from outgate.records.keys import InvalidKeyError, parse_auditor_private_keys, parse_review_keys
from outgate.records.verifier import MAX_LINE_BYTES
from outgate_review.keyring import derive_reader_key
from outgate_review.keys import RootKey

_MAX_KEY_FILE_BYTES = 2**20
"""Limit: A file passed to `--key` or `--identity`. The rest of the file is not read."""


def _load_keys[K](paths: tuple[Path, ...], parse_keys: Callable[[bytes], list[K]]) -> list[K]:
    keys = []
    for path in paths:
        with path.open("rb") as file:
            try:
                keys += parse_keys(file.read(_MAX_KEY_FILE_BYTES))
            except InvalidKeyError as error:
                raise click.ClickException(f"{path} {error}") from None
    return keys


def load_trusted_keys(paths: tuple[Path, ...]) -> TrustedKeys:
    return TrustedKeys(_load_keys(paths, parse_review_keys))


def load_identities(paths: tuple[Path, ...]) -> list[X25519PrivateKey]:
    """Load auditors' private keys, or derive the reader key from review's root key.

    If no auditor is configured, only the root key can decrypt an export once the database is gone.
    """

    def parse_keys(text: bytes) -> list[X25519PrivateKey]:
        if re.fullmatch(rb"\s*[!-~]{32,}\s*", text):
            return [derive_reader_key(RootKey(text.decode().strip()))]
        return parse_auditor_private_keys(text)

    return _load_keys(paths, parse_keys)


def read_lines(file: BinaryIO) -> Iterator[bytes]:
    """Iterate over lines. A line over `MAX_LINE_BYTES` is split into chunks, which fail verification."""
    return iter(partial(file.readline, MAX_LINE_BYTES), b"")
