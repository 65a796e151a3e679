"""Delivers the last records of a stopping sidecar: to review if it can, and otherwise to the log."""

import logging
import os
from pathlib import Path

from outgate.wire.log_format import format_batch
from outgate_sidecar.links.review import ReviewLink
from outgate_sidecar.session.journal import Journal

log = logging.getLogger(__name__)

# The kubelet leaves a sidecar at least 2 s between SIGTERM and SIGKILL.
LOG_DELAY_SECONDS = 0.5
EXIT_MARGIN_SECONDS = 1.0
_STDERR = 2


async def flush_records(journal: Journal, review: ReviewLink, grace_seconds: float, directory: Path | None) -> None:
    """Wait for review until `grace_seconds` are nearly over. Unstored records go to stderr, or to `directory`.

    The kubelet sends a sidecar SIGTERM only once the agent's containers have ended, and does not say how much of the
    grace period they used. SIGKILL may thus come at any time, so the records are logged first and the wait follows.
    No SIGKILL is due in a local run, which passes `directory`.
    """
    timeout = max(grace_seconds - EXIT_MARGIN_SECONDS, LOG_DELAY_SECONDS)
    first_timeout = timeout if directory else LOG_DELAY_SECONDS
    if await review.flush(first_timeout):
        return
    try:
        _write_unstored(journal, review, directory)
    except OSError as error:
        log.error("cannot write the records that review has not stored: %s", error.strerror)
    if await review.flush(timeout - first_timeout):
        log.warning("review has now stored every record, so no import is needed")


def _write_unstored(journal: Journal, review: ReviewLink, directory: Path | None) -> None:
    session = review.seal_offline()
    if session is None:
        log.warning("review never answered, so no action was allowed; %d records are discarded", journal.seq)
        return
    seq = max(review.stored_seq, journal.oldest_position.seq)
    path = directory / f"unstored-{session}.log" if directory else None
    summary = f"review has not stored {journal.seq - seq} records of session {session}"
    if path is None:
        # stderr may share its file description with stdout, which the decision log makes non-blocking.
        os.set_blocking(_STDERR, True)
        log.warning("%s; they follow, sealed. To store them, give this log to `outgate audit import`", summary)
    with open(path or _STDERR, "ab", closefd=path is not None) as output:
        while seq < journal.seq:
            records = journal.read_records(seq)
            output.writelines(format_batch(session, records))
            seq = records.end.seq
    if path is not None:
        log.warning("%s; to store them, run: outgate audit import --state %s %s", summary, directory, path)
