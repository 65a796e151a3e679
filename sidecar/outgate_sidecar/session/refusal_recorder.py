"""Records refusals within a quota of bytes, and counts the rest in summaries.

A refusal costs the agent nothing, so one record for each would let a session fill review's storage. Refusals with the
same reason, rule and destination form a group. Each group has a quota of its own within the session's, so that a
flood at one host does not abridge the records of an attempt at another. Summaries are written at once at first, and
less often as their number grows, which bounds their cost too.

Reference: Records / Floods of refusals

Past an hourly quota, refusals are counted in summary records. `audit show` prints one as `240 times: GET URL`, or as
`240 refusals such as GET URL` if they differed or were large. Each reason, rule and destination has its own share of
the quota. Metrics, `suggest` and `replay` count every refusal, but an example is neither suggested nor replayed. A
killed sidecar loses up to a minute's counts.
"""

import time
from collections import Counter
from collections.abc import Callable, Hashable

import msgspec
from msgspec.structs import replace

from outgate.containment.sensitive_redaction import DESTINATION_PREFIX
from outgate.events import Refused

QUOTA_PERIOD_SECONDS = 3600.0
MAX_IDENTICAL_REFUSALS = 16
"""Limit: Identical refusals recorded singly in an hour. Beyond it, they are counted in a summary."""
MAX_GROUP_REFUSAL_BYTES = 128 * 2**10
"""Limit: Records of refusals with one reason, rule and destination in an hour. Beyond it, a summary counts them."""
MAX_SESSION_REFUSAL_BYTES = 2**20
"""Limit: Records of one session's refusals in an hour. Beyond it, they are counted in summaries."""
MAX_SUMMARY_DELAY_SECONDS = 60.0
"""Limit: Time between summaries of refusals. Beyond it, they are written; a killed sidecar loses the last counts."""

_MAX_PENDING_SUMMARIES = 16
_MAX_SUMMARY_BYTES = 1024
_EXAMPLE_CHARACTERS = 200
_DELAY_PER_SUMMARY_SECONDS = 0.1


class RefusalRecorder:
    def __init__(self, write: Callable[[Refused], None], can_write: Callable[[], bool]) -> None:
        self._write = write
        self._can_write = can_write
        self._summaries: dict[Hashable, Refused] = {}
        self._last_flush = 0.0
        self._reset_quotas()

    def record(self, event: Refused) -> None:
        """Write `event`, or add it to a pending summary."""
        if time.monotonic() >= self._period_end:
            self._reset_quotas()
        encoded = msgspec.json.encode(event)
        size, event_hash = len(encoded), hash(encoded)
        destination = DESTINATION_PREFIX.match(event.target)
        group = (event.reason, event.rule, destination and destination[0])
        is_repeat = self._record_counts[event_hash] >= MAX_IDENTICAL_REFUSALS
        within_quota = (
            self._group_bytes[group] + size <= MAX_GROUP_REFUSAL_BYTES
            and self._session_bytes + size <= MAX_SESSION_REFUSAL_BYTES
        )
        if within_quota and not is_repeat and self._can_write():
            self._record_counts[event_hash] += 1
            self._group_bytes[group] += size
            self._session_bytes += size
            self._write(event)
        else:
            self._add_to_summary(event_hash if is_repeat and size <= _MAX_SUMMARY_BYTES else group, event, size)

    def flush_if_due(self) -> None:
        delay = min(MAX_SUMMARY_DELAY_SECONDS, self._summary_count * _DELAY_PER_SUMMARY_SECONDS)
        if self._summaries and self._can_write() and time.monotonic() >= self._last_flush + delay:
            self.flush()

    def flush(self) -> None:
        """Write every pending summary."""
        summaries, self._summaries = self._summaries, {}
        self._summary_count += len(summaries)
        self._last_flush = time.monotonic()
        for summary in summaries.values():
            self._write(summary)

    def _add_to_summary(self, key: Hashable, event: Refused, size: int) -> None:
        if key not in self._summaries and len(self._summaries) >= _MAX_PENDING_SUMMARIES:
            key = event.reason
        summary = self._summaries.get(key) or replace(event, count=0, since=time.time())
        if size > _MAX_SUMMARY_BYTES or replace(summary, count=1, since=None) != event:
            summary = replace(
                summary,
                target=summary.target[:_EXAMPLE_CHARACTERS],
                detail=summary.detail[:_EXAMPLE_CHARACTERS],
                rule=summary.rule if summary.rule == event.rule else None,
                facts=None,
                abridged=True,
            )
        self._summaries[key] = replace(summary, count=summary.count + 1)

    def _reset_quotas(self) -> None:
        self._period_end = time.monotonic() + QUOTA_PERIOD_SECONDS
        self._record_counts: Counter[int] = Counter()
        self._group_bytes: Counter[Hashable] = Counter()
        self._session_bytes = self._summary_count = 0
