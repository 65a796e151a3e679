"""Modified exports of a real review service, each checked by both verifiers."""

import asyncio
import base64
import json
from types import SimpleNamespace

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from outgate import events
from outgate.records import export_format, frames
from outgate.records.keys import encode_public_pem, parse_review_keys
from outgate.records.verifier import VerificationError, VerificationErrorKind, Verifier
from tests.support.records import make_read_intent, verify_export
from tests.support.review_replica import ReviewInstallation


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    async def make():
        async with ReviewInstallation(tmp_path_factory.mktemp("exports") / "db") as install:
            review = await install.start_replica()
            sidecars = [await review.connect_sidecar(pod=name) for name in ("one", "two", "three")]
            for sidecar in sidecars:
                await sidecar.record_events(*map(make_read_intent, ("/a", "/b", "/c")))
            earlier = await review.fetch_export()
            for sidecar in sidecars:
                await sidecar.record_events(make_read_intent("/d"), events.Closed())
            raw_exports = [earlier, await review.fetch_export(), await review.fetch_export("namespace=agents")]
            split = [export.splitlines(keepends=True) for export in raw_exports]
            pem = await review.call_ok("GET", "/v1/audit-key")
            return SimpleNamespace(earlier=split[0], complete=split[1], partial=split[2], pem=pem, key=sidecars[0].key)

    return asyncio.run(make())


def locate_error(exports, changed):
    result = verify_export(b"".join(changed), exports.pem)
    assert isinstance(result, VerificationError)
    return result.kind, result.session, result.seq


# In a complete export, record N of the first chain is line 3 + N, counting from 0. Each chain takes eight lines.


def test_export_verifies_with_crlf_bom_and_trailing_whitespace(exports):
    text = b"".join(exports.complete)
    for saved in (text, text.replace(b"\n", b"\r\n"), b"\xef\xbb\xbf" + text, text.rstrip(), text + b"\n\r\n"):
        report = verify_export(saved, exports.pem)
        assert (report.whole, report.chains, report.records, report.unclosed) == (True, 3, 15, 0)
    assert not verify_export(b"".join(exports.partial), exports.pem).whole
    assert (
        verify_export(b"".join(exports.earlier), exports.pem).notes[1]
        == "session two: no closing record after record 3"
    )


@settings(max_examples=600)
@given(data=st.data(), change=st.sampled_from(["edit", "drop", "reorder", "repeat", "truncate", "splice"]))
def test_every_modification_is_detected(exports, data, change):
    original = data.draw(st.sampled_from([exports.complete, exports.partial, exports.earlier]))
    changed, text = list(original), b"".join(original)

    def draw_slice(sequence):
        start = data.draw(st.integers(0, len(sequence) - 1))
        return slice(start, start + data.draw(st.integers(1, 9)))

    source_slice, target_slice = draw_slice(changed), draw_slice(changed)
    match change:
        case "edit":
            edit_slice = draw_slice(text)
            changed = [text[: edit_slice.start], data.draw(st.binary(max_size=3)), text[edit_slice.stop :]]
        case "drop":
            del changed[source_slice]
        case "reorder":
            del changed[source_slice]
            changed[target_slice.start : target_slice.start] = original[source_slice]
        case "repeat":
            changed[target_slice.start : target_slice.start] = original[source_slice]
        case "truncate":
            changed = [text[: data.draw(st.integers(0, len(text) - 2))]]
        case "splice":
            other = data.draw(st.sampled_from([exports.complete, exports.partial, exports.earlier]))
            changed[source_slice] = other[draw_slice(other)]
    assume(
        b"".join(changed).split()
        not in [b"".join(export).split() for export in (exports.complete, exports.partial, exports.earlier)]
    )
    assert isinstance(verify_export(b"".join(changed), exports.pem), VerificationError)


def test_error_reports_kind_and_first_invalid_record(exports):
    complete = exports.complete
    edited = complete[13].replace(b'"time":1', b'"time":2')
    assert locate_error(exports, [*complete[:13], edited, *complete[14:]]) == (VerificationErrorKind.ALTERED, "two", 2)
    assert locate_error(exports, [*complete[:13], *complete[14:]]) == (VerificationErrorKind.MISSING, "two", 2)
    assert locate_error(exports, [*complete[:13], complete[14], complete[13], *complete[15:]]) == (
        VerificationErrorKind.MISSING,
        "two",
        2,
    )
    assert locate_error(exports, [*complete[:14], *complete[13:]]) == (VerificationErrorKind.REPEATED, "two", 2)
    assert locate_error(exports, [*complete[:13], complete[5], *complete[14:]]) == (
        VerificationErrorKind.ALTERED,
        "two",
        2,
    )
    assert locate_error(exports, [*complete[:15], *complete[18:]]) == (VerificationErrorKind.MISSING, "two", 4)
    assert locate_error(exports, [*complete[:13], complete[13][:60]]) == (VerificationErrorKind.TRUNCATED, "two", 2)
    assert locate_error(exports, complete[:13]) == (VerificationErrorKind.TRUNCATED, "two", 2)


def test_missing_or_rolled_back_session_is_detected(exports):
    for changed in (
        [*exports.complete[:10], *exports.complete[18:]],
        [*exports.complete[:18], exports.complete[-1]],
        [*exports.partial[:9], *exports.partial[17:]],
        [*exports.complete[:2], *exports.earlier[2:8], *exports.complete[10:]],
    ):
        assert locate_error(exports, changed)[0] is VerificationErrorKind.MISSING


@pytest.mark.parametrize("stolen", [False, True])
def test_rehashed_chain_is_detected_even_with_the_sidecar_key(exports, stolen):
    records = [json.loads(line) for line in exports.complete[4:9]]
    records[1]["time"] += 1
    forged = [
        frames.encode_frame(
            r["time"], r.get("note", "").encode(), *(base64.b64decode(r.get(n, "")) for n in ("keys", "sealed"))
        )
        for r in records
    ]
    written, end = export_format.encode_record_lines(frames.START, forged)
    signature = frames.sign_checkpoint(exports.key if stolen else Ed25519PrivateKey.generate(), end)
    written.append(export_format.encode_line(export_format.Checkpoint(end.seq, end.hash.hex(), signature.hex())))
    changed = [*exports.complete[:4], *(line + b"\n" for line in written), *exports.complete[10:]]
    assert locate_error(exports, changed) == (VerificationErrorKind.FORGED, "one", 1)


@pytest.mark.parametrize(
    "text", [b"", b"\x1f\x8b\x08\0", b"kind: AgentPolicy\n", b'{"a": 1}\n', b"[" * 100_000], ids=len
)
def test_other_file_format_is_reported_as_not_an_export(exports, text):
    with pytest.raises(VerificationError) as result:
        Verifier([text], export_format.TrustedKeys(parse_review_keys(exports.pem))).verify()
    assert result.value.kind is VerificationErrorKind.NOT_AN_EXPORT


def test_unknown_key_is_reported_as_wrong_key(exports):
    result = verify_export(b"".join(exports.complete), encode_public_pem(Ed25519PrivateKey.generate().public_key()))
    assert (result.kind, result.line) == (VerificationErrorKind.WRONG_KEY, 1)
