import gc
import shutil

import msgspec
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from hypothesis import given, settings
from hypothesis import strategies as st

from outgate.events import Event, Transcribed
from outgate.records import frames
from outgate.records.encryption import Unsealer
from outgate_sidecar.session.journal import MAX_UNSEALED_EVENTS, SEGMENT_BYTES, Journal

AUDITOR = X25519PrivateKey.generate()
READERS = [AUDITOR.public_key().public_bytes_raw()]


def create_event(text):
    return Transcribed(1, "output", text)


class FakeReview:
    """Reads, verifies and releases a journal's records, as the link and review do."""

    def __init__(self):
        self.stored, self.frames = frames.START, []

    def open_journal(self, directory):
        journal = Journal(directory)
        journal.resume(self.stored, READERS)
        return journal

    def store_batch(self, journal):
        records = journal.read_records(self.stored.seq)
        split = frames.split_frames(records.frames)
        assert split and (records.start, frames.advance_chain(records.start, split)) == (self.stored, records.end)
        assert frames.is_valid_checkpoint(journal.public_key, records.end, records.signature)
        self.stored, self.frames = records.end, self.frames + split
        journal.release_records(self.stored.seq)

    def unseal_events(self, journal):
        while self.stored.seq < journal.seq:
            self.store_batch(journal)
        opener = Unsealer([AUDITOR])
        return [
            msgspec.json.decode(opener.unseal_event(*frames.decode_frame(frame)[2:]), type=Event)
            for frame in self.frames
        ]


steps = st.one_of(
    st.sampled_from([0, 300, SEGMENT_BYTES // 3, SEGMENT_BYTES + 1]),
    st.sampled_from(["ship", "resend", "crash", "reconnect"]),
)


@settings(max_examples=60)
@given(script=st.lists(steps, max_size=20))
def test_every_record_is_stored_once_and_in_order_across_crashes(tmp_path_factory, script):
    directory, review, written = tmp_path_factory.mktemp("journal"), FakeReview(), []
    journal = review.open_journal(directory)
    for step in script:
        if isinstance(step, int):
            written.append(create_event(f"{len(written)}\n" + "x" * step))
            assert journal.append(written[-1]) == len(written)
        elif step == "crash":
            journal = review.open_journal(directory)
        elif step == "reconnect":
            journal.resume(review.stored, READERS)
        elif review.stored.seq < len(written):
            review.store_batch(journal) if step == "ship" else journal.read_records(review.stored.seq)
    assert review.unseal_events(journal) == written
    assert len(list(directory.glob("*.*"))) == 1
    shutil.rmtree(directory)


def test_recovery_discards_truncated_frame(tmp_path):
    review = FakeReview()
    journal = review.open_journal(tmp_path)
    journal.append(create_event("complete"))
    journal._map.write(frames.HEADER.pack(1, 0, 0, 40) + b"half")
    journal = review.open_journal(tmp_path)
    assert journal.append(create_event("next")) == 2
    assert review.unseal_events(journal) == [create_event("complete"), create_event("next")]


def test_unsealed_events_are_buffered_up_to_the_limit_until_readers_are_known(tmp_path):
    journal, early_events = (
        Journal(tmp_path),
        [create_event(f"early {number}") for number in range(MAX_UNSEALED_EVENTS)],
    )
    for event in early_events:
        assert not journal.is_full
        journal.append(event)
    assert journal.is_full
    assert [path.name for path in tmp_path.iterdir()] == ["key"]
    journal.resume(frames.START, READERS)
    assert not journal.is_full
    assert FakeReview().unseal_events(journal) == early_events


def test_writer_retains_no_key_that_decrypts_earlier_records(tmp_path):
    review = FakeReview()
    journal = review.open_journal(tmp_path)
    for _ in range(3):
        journal.append(create_event("the customer list"))
    assert len(review.unseal_events(journal)) == 3
    assert not any(b"customer" in path.read_bytes() for path in tmp_path.iterdir())
    key_material = [referent for referent in gc.get_referents(journal._sealer) if isinstance(referent, bytes | AESGCM)]
    assert [type(referent) for referent in key_material] == [bytes, bytes]

    def can_decrypt(secret, frame):
        return Unsealer([], secret).unseal_event(b"", frames.decode_frame(frame).sealed) is not None

    secrets = [*key_material, (tmp_path / "key").read_bytes()]
    assert not any(can_decrypt(secret, frame) for secret in secrets for frame in review.frames)
    journal.append(create_event("the future"))
    review.store_batch(journal)
    assert any(can_decrypt(secret, review.frames[-1]) for secret in secrets)


@pytest.mark.parametrize("segment_content", [b"", bytes(SEGMENT_BYTES), b"\0\x10\0\0" + bytes(8000)], ids=len)
def test_chain_resumes_from_stored_position_after_spool_loss(tmp_path, segment_content):
    review = FakeReview()
    journal = review.open_journal(tmp_path)
    journal.append(create_event("stored"))
    review.store_batch(journal)
    del journal
    next(tmp_path.glob("*.*")).write_bytes(segment_content)
    journal = Journal(tmp_path)
    journal.append(create_event("after"))
    journal.resume(review.stored, READERS)
    assert review.unseal_events(journal) == [create_event("stored"), create_event("after")]


def test_resume_rejects_a_position_from_another_chain(tmp_path):
    journal = FakeReview().open_journal(tmp_path)
    journal.append(create_event("not stored yet"))
    for foreign in (frames.Position(1, b"x" * 32), frames.Position(2, b"x" * 32)):
        with pytest.raises(OSError, match="chain mismatch at seq="):
            journal.resume(foreign, READERS)
    assert FakeReview().unseal_events(journal) == [create_event("not stored yet")]


def test_failed_append_leaves_the_chain_unchanged(tmp_path):
    review, directory = FakeReview(), tmp_path / "journal"
    journal = review.open_journal(directory)
    with pytest.raises(OSError, match="a record is over"):
        journal.append(create_event("x" * frames.MAX_EVENT_BYTES))
    journal.append(create_event("first"))
    directory.rename(tmp_path / "away")
    with pytest.raises(FileNotFoundError):
        journal.append(create_event("x" * SEGMENT_BYTES))
    (tmp_path / "away").rename(directory)
    assert journal.append(create_event("second")) == 2
    assert review.unseal_events(journal) == [create_event("first"), create_event("second")]
