"""A link's lease, which is shortened while the link is silent."""

import time
from typing import Literal

from outgate import events
from outgate_sidecar.session.session import Session

SILENT_LEASE_SECONDS = 3.0
"""Limit: Reconnecting after a link falls silent. Beyond it, actions get `lease-lapsed`, and open ones are aborted."""


class LinkLease:
    """Distinguishes a server that is down from one that is silent.

    A server that refuses connections or answers with an error is down. It cannot be holding a lock for this sidecar,
    so the lease runs its full term. A silent server may be up, with a lock that does not arrive. So new actions wait in
    the gate, and the lease is shortened to `SILENT_LEASE_SECONDS`, which lets open actions survive a reconnect.
    """

    def __init__(self, session: Session, kind: Literal["policy", "session"]) -> None:
        self._session = session
        self._kind = kind
        self._deadline = 0.0

    def renew(self, ttl_seconds: float) -> None:
        self._deadline = time.monotonic() + ttl_seconds
        self._session.silent_links.discard(self._kind)
        self._apply_deadline(self._deadline)

    def mark_silent(self) -> None:
        if self._kind not in self._session.silent_links:
            self._session.silent_links.add(self._kind)
            self._apply_deadline(min(self._deadline, time.monotonic() + SILENT_LEASE_SECONDS))

    def mark_down(self) -> None:
        if self._kind in self._session.silent_links:
            self._session.silent_links.remove(self._kind)
            self._apply_deadline(self._deadline)

    def _apply_deadline(self, deadline: float) -> None:
        self._session.renew_lease(events.Leased(**{self._kind: deadline}))
