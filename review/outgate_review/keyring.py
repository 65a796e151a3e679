"""Review's keys for records. All are derived from the root key, so replicas agree and the database contains none."""

import time

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from outgate.records import export_format
from outgate.records.keys import encode_public_pem
from outgate_review.config import AuditConfig, read_secret
from outgate_review.errors import StartupError
from outgate_review.keys import RootKey, RootKeyring


class AuditKeyring:
    """`readers` are the public keys that sidecars seal to. `identities` unseal anything ever sealed to review."""

    def __init__(self, root_key: RootKey, config: AuditConfig) -> None:
        other_keys = (RootKey(read_secret(file)) for file in config.other_key_files)
        self.root_keys = root_keys = RootKeyring((root_key, *other_keys))
        signing_keys = [
            Ed25519PrivateKey.from_private_bytes(root_key.derive_key("audit signing")) for root_key in root_keys
        ]
        self._signing_key = signing_keys[0]
        self.trusted_keys = export_format.TrustedKeys(key.public_key() for key in signing_keys)
        self.identities = [derive_reader_key(root_key) for root_key in root_keys]
        review_reads = not config.auditors if config.review_reads is None else config.review_reads
        review_readers = [self.identities[0].public_key()] if review_reads else []
        self.readers = tuple(key.public_bytes_raw() for key in (*review_readers, *config.parse_auditor_keys()))

    def sign(self, statement: export_format.Statement) -> bytes:
        return export_format.sign_statement(self._signing_key, statement)

    def export_public_keys(self) -> bytes:
        return b"".join(map(encode_public_pem, self.trusted_keys.keys.values()))

    def check_ledger_key(self, line: bytes) -> None:
        """Raise `StartupError` if the ledger `line` names a signing key that none of the root keys derives."""
        ledger = export_format.parse_unverified(line, export_format.Ledger)
        if ledger and ledger.by not in self.trusted_keys.keys:
            raise StartupError(
                f"the database was written with another root key (key id {ledger.by[:16]!r}, and review has "
                f"{', '.join(self.trusted_keys.keys)}); restore that key, or list it in audit.otherKeyFiles. "
                "If it is lost, start with an empty database"
            )

    def verify_chain(
        self, opening_line: bytes, receipt_line: bytes
    ) -> tuple[export_format.Opening, export_format.Receipt] | None:
        """Decode the lines. Return None unless review signed both and the receipt refers to this opening."""
        opening, receipt = (
            self.trusted_keys.parse_verified(opening_line, export_format.Opening),
            self.trusted_keys.parse_verified(receipt_line, export_format.Receipt),
        )
        return (
            (opening, receipt)
            if opening and receipt and receipt.opening == export_format.hash_line(opening_line)
            else None
        )


def derive_reader_key(root_key: RootKey) -> X25519PrivateKey:
    return X25519PrivateKey.from_private_bytes(root_key.derive_key("audit reading"))


def get_time_micros() -> int:
    return time.time_ns() // 1000
