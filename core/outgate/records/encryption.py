"""Encryption of events to their readers, with forward secrecy.

A random secret is wrapped to each reader with HPKE. For every record, a hash ratchet derives a single-use AES-GCM key
and replaces the secret, so a compromised sidecar cannot decrypt the records that it has already written.
"""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from hashlib import sha512

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from outgate.events import Closed, Event, Intent, Opened, Outcome
from outgate.records.frames import RECORDS_PER_BLOCK, TAG_BYTES, Note, Position, encode_frame, hash_frame
from outgate.records.keys import KEY_ID_BYTES, compute_key_id

MAX_READERS = 8
"""Limit: Readers of a record, of which review reserves one and the rest are auditors' keys. Beyond it, review does not
start.
"""
_WRAPPED_SECRET_BYTES = KEY_ID_BYTES + 32 + 32 + TAG_BYTES
_MAX_NOTE_FAULT_CHARACTERS = 128
# The upper bound on a frame's size minus its event's size.
MAX_OVERHEAD_BYTES = 2048
# After a longer pause a record carries a new secret, since retention may have pruned the one that carried the last.
_MAX_IDLE_MICROSECONDS = 1800 * 10**6

_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
_INFO = b"outgate/1 secret"
# A constant nonce is safe because each key encrypts one event.
_NONCE = bytes(12)


def _advance_ratchet(secret: bytes) -> tuple[bytes, AESGCM]:
    """Return the next secret, and the cipher for the current record."""
    digest = sha512(secret).digest()
    return digest[:32], AESGCM(digest[32:])


class Sealer:
    """Appends records to the chain at `start`. `readers` are raw X25519 public keys."""

    __slots__ = ("_approved", "_readers", "_secret", "_secret_expires", "hash", "seq")

    def __init__(self, start: Position, readers: Sequence[bytes]) -> None:
        self.seq, self.hash = start
        self._approved: set[int] = set()
        self._secret_expires = 0
        self.set_readers(readers)

    def set_readers(self, readers: Sequence[bytes]) -> None:
        self._readers = [X25519PublicKey.from_public_bytes(reader) for reader in readers]
        self.discard_secret()

    def discard_secret(self) -> None:
        """Make the next record generate and carry a new secret."""
        self._secret = b""

    def seal_event(self, event: Event, encoded: bytes, time: int) -> bytes:
        """Return the next frame. `encoded` is `event` as JSON, and `time` is Unix time in microseconds."""
        has_secret = self._secret and self.seq % RECORDS_PER_BLOCK and time < self._secret_expires
        keys = b"" if has_secret else self._rotate_secret()
        self._secret_expires = time + _MAX_IDLE_MICROSECONDS
        self._secret, cipher = _advance_ratchet(self._secret)
        sealed = cipher.encrypt(_NONCE, encoded, None)
        self.seq += 1
        needs_note = event.intent in self._approved if isinstance(event, Outcome) else _needs_note(event)
        frame = encode_frame(time, self._create_note(event) if needs_note else b"", keys, sealed)
        self.hash = hash_frame(self.hash, frame)
        return frame

    def _rotate_secret(self) -> bytes:
        self._secret, keys = generate_secret(self._readers)
        return keys

    def _create_note(self, event: Event) -> bytes:
        if isinstance(event, Outcome):
            self._approved.remove(event.intent)
        elif isinstance(event, Intent):
            self._approved.add(self.seq)
        return encode_note(event)


def generate_secret(readers: Iterable[X25519PublicKey]) -> tuple[bytes, bytes]:
    """Return a random secret, and the `keys` field that wraps it to each of `readers`."""
    secret = os.urandom(32)
    return secret, b"".join(compute_key_id(reader) + _SUITE.encrypt(secret, reader, _INFO) for reader in readers)


def encode_note(event: Event) -> bytes:
    kind = str(event.__struct_config__.tag)
    if isinstance(event, Outcome):
        fault = event.fault and event.fault[:_MAX_NOTE_FAULT_CHARACTERS].encode("ascii", "replace").decode()
        return msgspec.json.encode(Note(kind, intent=event.intent, status=event.status, fault=fault))
    return msgspec.json.encode(Note(kind, getattr(event, "approval", None), status=getattr(event, "status", None)))


def _needs_note(event: Event) -> bool:
    return type(event) in (Opened, Closed) or getattr(event, "approval", None) is not None


class Unsealer:
    """Decrypts records in chain order, starting at one that has a `keys` field, or at an earlier `secret`."""

    def __init__(self, identities: Iterable[X25519PrivateKey], secret: bytes = b"") -> None:
        self._identities = {compute_key_id(identity.public_key()): identity for identity in identities}
        self.secret = secret

    def unseal_event(self, keys: bytes, sealed: bytes) -> bytes | None:
        """Return the event as JSON, or None if it is corrupt or not sealed to one of the identities."""
        if keys:
            self.secret = self._unwrap_secret(keys)
        if not self.secret:
            return None
        self.secret, cipher = _advance_ratchet(self.secret)
        try:
            return cipher.decrypt(_NONCE, sealed, None)
        except InvalidTag:
            return None

    def _unwrap_secret(self, keys: bytes) -> bytes:
        for start in range(0, min(len(keys), MAX_READERS * _WRAPPED_SECRET_BYTES), _WRAPPED_SECRET_BYTES):
            if identity := self._identities.get(keys[start : start + KEY_ID_BYTES]):
                with suppress(InvalidTag, ValueError):
                    return _SUITE.decrypt(keys[start + KEY_ID_BYTES : start + _WRAPPED_SECRET_BYTES], identity, _INFO)
        return b""
