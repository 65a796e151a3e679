"""PEM encoding and short ids of review's and auditors' keys."""

import re
from hashlib import sha256
from typing import Any

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

KEY_ID_BYTES = 8

_PEM_BLOCK = re.compile(rb"-----BEGIN [A-Z ]+-----[^-]+-----END [A-Z ]+-----")
_ROLES: dict[type, str] = {
    Ed25519PublicKey: "review's public key (Ed25519)",
    X25519PublicKey: "an auditor's public key (X25519)",
    X25519PrivateKey: "an auditor's private key (X25519)",
}


class InvalidKeyError(ValueError):
    """A PEM file has the wrong content. The caller prefixes the message with the file's name."""


def compute_key_id(key: Ed25519PublicKey | X25519PublicKey) -> bytes:
    return sha256(key.public_bytes_raw()).digest()[:KEY_ID_BYTES]


def parse_review_keys(pem: bytes) -> list[Ed25519PublicKey]:
    return _parse_keys(pem, Ed25519PublicKey)


def parse_auditor_public_keys(pem: bytes) -> list[X25519PublicKey]:
    return _parse_keys(pem, X25519PublicKey)


def parse_auditor_private_keys(pem: bytes) -> list[X25519PrivateKey]:
    return _parse_keys(pem, X25519PrivateKey)


def _parse_keys(pem: bytes, key_type: type) -> list[Any]:
    """Return every key in `pem`. Raise `InvalidKeyError` if there is none, or one is not of `key_type`."""
    keys = []
    for block in _PEM_BLOCK.findall(pem) or [b""]:
        key = _load_pem_block(block)
        if not isinstance(key, key_type):
            actual_role = next(
                (role for role_type, role in _ROLES.items() if isinstance(key, role_type)), "something else"
            )
            raise InvalidKeyError(f"must hold {_ROLES[key_type]} as PEM, but holds {actual_role}")
        keys.append(key)
    return keys


def encode_public_pem(key: Ed25519PublicKey | X25519PublicKey) -> bytes:
    return key.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)


def encode_private_pem(key: X25519PrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def _load_pem_block(block: bytes) -> object:
    try:
        if b"PRIVATE" in block:
            return serialization.load_pem_private_key(block, None)
        return serialization.load_pem_public_key(block)
    except ValueError, TypeError, UnsupportedAlgorithm:
        return None
