"""A verifier and a reader that follow docs/record-format.md, and import nothing of Outgate's."""

import base64
import hashlib
import hmac
import json
import re
import struct

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

VERIFIED, TAMPERED, UNCLOSED = 0, 1, 2
ZERO_HASH = "00" * 32


def sha256_hex(data):
    return hashlib.sha256(data).hexdigest()


def require(condition):
    if not condition:
        raise ValueError


def encode_compact(**fields):
    return json.dumps({k: v for k, v in fields.items() if v != ""}, separators=(",", ":"), ensure_ascii=False).encode()


def get_exit_status(export: bytes, review_keys: list[bytes]) -> int:
    lines = [line for raw in export.removeprefix(b"\xef\xbb\xbf").split(b"\n") if (line := raw.rstrip(b"\r"))]
    try:
        return _verify_lines(lines[::-1], {sha256_hex(key)[:16]: key for key in review_keys})
    except ValueError, KeyError, IndexError, TypeError, struct.error, InvalidSignature:
        return TAMPERED


def _verify_lines(unread, keys):
    digest, result = [ZERO_HASH], VERIFIED

    def read_statement(kind):
        line = unread.pop()
        fields, match = json.loads(line), re.fullmatch(rb'(.*),"signature":"([0-9a-f]{128})"}', line)
        require(match and fields["type"] == kind)
        key = Ed25519PublicKey.from_public_bytes(keys[fields["by"]])
        key.verify(bytes.fromhex(match[2].decode()), b"outgate/1 statement\n" + match[1])
        digest.append(sha256_hex(bytes.fromhex(digest[-1]) + line))
        return fields, sha256_hex(line)

    export, _ = read_statement("export")
    require(export["version"] == 1)
    ledger = read_statement("ledger")[0] if export["whole"] else None
    number, last = (ledger["after"], ledger["base"]) if ledger else (0, ZERO_HASH)
    dropped_count = 0
    while len(unread) > 1:
        if ledger and unread[-1].startswith(b'{"type":"ledger"'):
            later, _ = read_statement("ledger")
            require(later["after"] > number)
            number, last, dropped_count = later["after"], later["base"], later["after"]
            continue
        opening, opening_hash = read_statement("opening")
        adjacent = opening["number"] == number + 1
        require(opening["number"] > number and (not adjacent or opening["previous"] == last))
        require(not ledger or (adjacent and not opening["broken"]))
        number, last = opening["number"], opening_hash
        receipt, _ = read_statement("receipt")
        require(receipt["opening"] == opening_hash)
        note = _verify_chain(unread, receipt, Ed25519PublicKey.from_public_bytes(bytes.fromhex(opening["key"])))
        if note is None:
            proof, _ = read_statement("ledger" if unread[-1].startswith(b'{"type":"ledger"') else "receipt")
            if proof["type"] == "ledger":
                require(proof["after"] >= number)
            else:
                require(proof["opening"] == opening_hash and proof["pruned"] and proof["after"] >= receipt["seq"])
            continue
        fully_pruned = receipt["pruned"] and receipt["after"] == receipt["seq"]
        if not fully_pruned and (opening["lost"] or json.loads(note or "{}").get("event") != "closed"):
            result = UNCLOSED
    require(not ledger or dropped_count > ledger["count"] or (number, last) == (ledger["count"], ledger["hash"]))
    require(digest[-1] == read_statement("end")[0]["digest"])
    return result


def _verify_chain(unread, receipt, key):
    """Return the last record's note, or None if a statement interrupts the chain."""
    head, note, is_signed = receipt["base"], "", True
    for seq in range(receipt["after"] + 1, receipt["seq"] + 1):
        if is_signed and unread[-1].startswith((b'{"type":"receipt"', b'{"type":"ledger"')):
            return None
        record = json.loads(line := unread.pop())
        note, time = record.get("note", ""), record["time"]
        require(type(note) is str and type(time) is int)
        parts = [note.encode(), *(base64.b64decode(record.get(name, "")) for name in ("keys", "sealed"))]
        head = sha256_hex(bytes.fromhex(head) + struct.pack(">QHHI", time, *map(len, parts)) + b"".join(parts))
        wrapped, sealed = (base64.b64encode(part).decode() for part in parts[1:])
        require(
            line == encode_compact(type="record", seq=seq, time=time, note=note, keys=wrapped, sealed=sealed, hash=head)
        )
        if is_signed := seq == receipt["seq"] or unread[-1].startswith(b'{"type":"checkpoint"'):
            signature = bytes.fromhex(json.loads(line := unread.pop())["signature"])
            require(line == encode_compact(type="checkpoint", seq=seq, hash=head, signature=signature.hex()))
            key.verify(signature, b"outgate/1 checkpoint\n" + struct.pack(">Q", seq) + bytes.fromhex(head))
    require(head == receipt["hash"])
    return note


def decrypt_events(export: bytes, auditor: bytes) -> list[bytes]:
    private, opened = X25519PrivateKey.from_private_bytes(auditor), []
    key_id = bytes.fromhex(sha256_hex(private.public_key().public_bytes_raw())[:16])
    for record in filter(lambda line: line["type"] == "record", map(json.loads, export.splitlines())):
        keys = base64.b64decode(record.get("keys", ""))
        for entry in (keys[start : start + 88] for start in range(0, len(keys), 88)):
            if entry[:8] == key_id:
                secret = _unwrap_secret(private, entry[8:40], entry[40:])
        derived = hashlib.sha512(secret).digest()
        secret = derived[:32]
        opened.append(AESGCM(derived[32:]).decrypt(bytes(12), base64.b64decode(record["sealed"]), None))
    return opened


def _unwrap_secret(private, encapsulated, ciphertext):
    """RFC 9180, sections 4.1 and 5.1, implemented independently of the HPKE library that Outgate uses."""

    def extract(suite, salt, label, material):
        return hmac.digest(salt, b"HPKE-v1" + suite + label + material, "sha256")

    def expand(suite, key, label, info, size):
        return hmac.digest(key, struct.pack(">H", size) + b"HPKE-v1" + suite + label + info + b"\1", "sha256")[:size]

    kem, suite = b"KEM\0\x20", b"HPKE\0\x20\0\1\0\2"
    agreed = extract(kem, b"", b"eae_prk", private.exchange(X25519PublicKey.from_public_bytes(encapsulated)))
    shared = expand(kem, agreed, b"shared_secret", encapsulated + private.public_key().public_bytes_raw(), 32)
    context = b"\0" + extract(suite, b"", b"psk_id_hash", b"") + extract(suite, b"", b"info_hash", b"outgate/1 secret")
    secret = extract(suite, shared, b"secret", b"")
    key, nonce = expand(suite, secret, b"key", context, 32), expand(suite, secret, b"base_nonce", context, 12)
    return AESGCM(key).decrypt(nonce, ciphertext, None)
