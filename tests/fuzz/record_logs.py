"""A sidecar's log, as `outgate audit import` reads it. No other line hides or alters a batch."""

from outgate.records.frames import START
from outgate.wire.log_format import LoggedBatch, format_batch, parse_batches
from outgate.wire.review import Records
from tests.fuzz.registry import register_target

BATCH = LoggedBatch("session", Records(START, bytes(3000), START, bytes(64)))
LINES = list(format_batch(BATCH.session, BATCH.records))


@register_target(b"".join(format_batch("other", Records(START, b"frames", START, b"signature"))))
def record_log(data: bytes) -> None:
    assert BATCH in parse_batches([LINES[1], *data.splitlines(), LINES[0]])[0]
