"""The root key, which is stored outside the database, and encryption and tokens with keys derived from it.

Reference: Records / Keys

| Key | Held by | Use |
|---|---|---|
| Review's signing key | Review, derived from the root key | Signs the ledger, each opening and each receipt |
| Review's reading key | The same | Opens records for `audit show`, `audit search` and the page |
| An auditor's key | A person, offline | Opens records with `--identity` |
| A session's signing key | The sidecar, on its own volume | Signs checkpoints |

The root key also encrypts held bodies and the text of cards, with AES-256-GCM, and authenticates logins, cards and
grants. A card whose row was altered counts as expired. After `bodyRetention`, a card loses its body and excerpts, and
the card of a `sensitive` session also its details and all of its target but the method and host.

Exporting or importing records needs the verb `export` in their namespace, and a whole export needs it cluster-wide.
"""

import base64
import hmac
import os
import secrets
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import ClassVar, Protocol

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.fernet import Fernet, InvalidToken
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from outgate_review.errors import StartupError

_NONCE_BYTES = 12


class TokenPayload(Protocol):
    """A struct that is encoded in a token. `token_purpose` selects the key, so changing it invalidates tokens."""

    token_purpose: ClassVar[str]


def generate_key() -> str:
    return secrets.token_hex(32)


def load_or_create_key(path: Path) -> str:
    """Return the key in `path`, creating the file with mode 0600 if needed. Concurrent callers get the same key."""
    if not path.exists():
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as temporary_file, suppress(FileExistsError):
            temporary_file.write(generate_key())
            temporary_file.flush()
            os.fsync(temporary_file.fileno())
            os.link(temporary_file.name, path)
    return path.read_text().strip()


class RootKey:
    def __init__(self, root: str) -> None:
        if len(root) < 32:
            raise StartupError("the review key is under 32 characters; make one with `openssl rand -hex 32`")
        self._root = root.encode()
        self._mac_key = self.derive_key("row authentication")

    def encrypt(self, name: str, plaintext: bytes) -> bytes:
        """Encrypt with a key derived from `name`, such as an approval's id, so that rows cannot be swapped."""
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + AESGCM(self.derive_key(f"body {name}")).encrypt(nonce, plaintext, None)

    def decrypt(self, name: str, ciphertext: bytes) -> bytes | None:
        """Return the plaintext, or None if it was encrypted with a different root key or `name`."""
        with suppress(InvalidTag, ValueError):
            return AESGCM(self.derive_key(f"body {name}")).decrypt(
                ciphertext[:_NONCE_BYTES], ciphertext[_NONCE_BYTES:], None
            )
        return None

    def compute_mac(self, message: bytes) -> bytes:
        return hmac.digest(self._mac_key, message, "sha256")

    def issue_token(self, value: TokenPayload) -> str:
        """Return an encrypted, timestamped token that `verify_token` accepts only for the same payload type."""
        return self._create_fernet(type(value)).encrypt(msgspec.json.encode(value)).decode()

    def verify_token[T: TokenPayload](self, token: str, payload_type: type[T], ttl_seconds: int) -> T | None:
        with suppress(InvalidToken, ValueError):
            return msgspec.json.decode(self._create_fernet(payload_type).decrypt(token, ttl_seconds), type=payload_type)
        return None

    def _create_fernet(self, payload_type: type[TokenPayload]) -> Fernet:
        return Fernet(base64.urlsafe_b64encode(self.derive_key(f"token {payload_type.token_purpose}")))

    def derive_task_seed(self) -> bytes:
        """Return the seed of the key pair that signs task tokens."""
        return self.derive_key("task tokens")

    def derive_key(self, purpose: str) -> bytes:
        return HKDF(SHA256(), 32, None, purpose.encode()).derive(self._root)


class RootKeyring(tuple[RootKey, ...]):
    """The current root key, which encrypts and authenticates, then the other ones, which only decrypt and verify."""

    def encrypt(self, name: str, plaintext: bytes) -> bytes:
        return self[0].encrypt(name, plaintext)

    def decrypt(self, name: str, ciphertext: bytes) -> bytes | None:
        return next((plaintext for key in self if (plaintext := key.decrypt(name, ciphertext)) is not None), None)

    def compute_mac(self, table: str, values: Sequence[object]) -> bytes:
        return self[0].compute_mac(msgspec.json.encode((table, values)))

    def verify_mac(self, table: str, values: Sequence[object], mac: bytes | None) -> bool:
        message = msgspec.json.encode((table, values))
        return isinstance(mac, bytes) and any(hmac.compare_digest(key.compute_mac(message), mac) for key in self)
