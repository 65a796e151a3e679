import json

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from outgate import events
from outgate.records import encryption, export_format, frames
from outgate.records.entries import unseal_export
from outgate.records.keys import encode_public_pem
from outgate.records.verifier import Verifier
from tests.support import spec_verifier
from tests.support.prerequisites import ROOT
from tests.support.records import verify_export

VECTORS = json.loads((ROOT / "docs/record-vectors.json").read_text())
REVIEW, SIDECAR = (
    Ed25519PrivateKey.from_private_bytes(bytes.fromhex(VECTORS[name])) for name in ("reviewSeed", "sidecarSeed")
)
AUDITOR = X25519PrivateKey.from_private_bytes(bytes.fromhex(VECTORS["auditorKey"]))
LINES = [line.encode() for line in VECTORS["export"]]
EXPORT = b"\n".join(LINES)
EVENTS = [record["event"].encode() for record in VECTORS["records"]]


def unseal_vectors():
    return list(
        unseal_export(Verifier(LINES, export_format.TrustedKeys([REVIEW.public_key()])).iterate_records(), [AUDITOR])
    )


def test_writer_reproduces_vectors_exactly(monkeypatch):
    wrapped = bytes.fromhex(VECTORS["secret"]), bytes.fromhex(VECTORS["keys"])
    monkeypatch.setattr(encryption, "generate_secret", lambda readers: wrapped)
    sealer, sealed = encryption.Sealer(frames.START, []), []
    for record, text in zip(VECTORS["records"], EVENTS, strict=True):
        known = json.loads(text)["event"] != "novel"
        event = msgspec.json.decode(text, type=events.Event) if known else events.Transcribed(1, "", "")
        sealed.append(sealer.seal_event(event, text, record["time"]))
        assert (sealed[-1].hex(), sealer.hash.hex()) == (record["frame"], record["hash"])
    written, end = export_format.encode_record_lines(frames.START, sealed)
    written.append(
        export_format.encode_line(
            export_format.Checkpoint(end.seq, end.hash.hex(), frames.sign_checkpoint(SIDECAR, end).hex())
        )
    )
    statements = [
        export_format.sign_statement(REVIEW, msgspec.json.decode(line, type=export_format.Line))
        for line in (*LINES[:4], LINES[-1])
    ]
    assert [*statements[:4], *written, statements[4]] == LINES


def test_vectors_verify_and_decrypt_with_reference_verifier():
    report = verify_export(EXPORT, encode_public_pem(REVIEW.public_key()))
    assert (report.records, report.unclosed) == (len(EVENTS), 0)
    assert spec_verifier.decrypt_events(EXPORT, AUDITOR.private_bytes_raw()) == EVENTS


def test_reader_preserves_unknown_kinds_and_fields():
    started, _, intent, novel, closed = unseal_vectors()
    assert (started.event["pod"], closed.decode_event()) == ("agents/ci-fixer-x7", events.Closed())
    assert (intent.event["later"], intent.decode_event().rule, intent.outcome["status"]) == ([1], "comment", 201)
    assert (novel.event, novel.decode_event()) == ({"event": "novel", "text": "é"}, None)


def test_any_single_byte_change_fails_verification():
    pem = encode_public_pem(REVIEW.public_key())
    for index in range(len(EXPORT)):
        changed = EXPORT[:index] + bytes([EXPORT[index] ^ (1, 0x20, 0x80)[index % 3]]) + EXPORT[index + 1 :]
        assert isinstance(verify_export(changed, pem), Exception), index
