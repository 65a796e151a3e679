"""Review's metrics. Gauges that are read from the database are the same on every replica."""

from prometheus_client import Counter, Gauge, Histogram

# Prometheus sets the label `namespace` to the namespace of review's own pod.
_NAMESPACE_LABEL = ["agent_namespace"]

PENDING = Gauge("outgate_review_approvals_pending", "Approvals that wait for an answer.", _NAMESPACE_LABEL)
OLDEST_PENDING = Gauge(
    "outgate_review_oldest_pending_seconds", "Age of the oldest approval that waits.", _NAMESPACE_LABEL
)
OUTBOX_DUE = Gauge("outgate_review_outbox_due", "Notices that a channel has yet to take.", ["channel"])
LINKS = Gauge("outgate_review_links", "Sidecars connected to this replica.")
TAINTED_SESSIONS = Gauge(
    "outgate_review_tainted_sessions",
    "Sessions connected to this replica that bear a label.",
    [*_NAMESPACE_LABEL, "label"],
)
RESOLVED = Counter("outgate_review_approvals", "Approvals that stopped being pending.", [*_NAMESPACE_LABEL, "status"])
REFUSED = Counter("outgate_review_refused", "Decisions and orders that were refused.", ["reason"])
UNROUTED = Counter("outgate_review_unrouted", "Cards that no channel, or not the named one, takes.", _NAMESPACE_LABEL)
DELIVERIES = Counter("outgate_review_deliveries", "Attempts to deliver a notice.", ["channel", "result"])
RECORDS = Counter("outgate_review_records", "Records stored.")
STORAGE_FREE = Gauge("outgate_review_storage_free_ratio", "The share of review's storage that is free.")
STORAGE_STOPS = Counter(
    "outgate_review_storage_stops", "Leases withheld because storage is nearly full.", _NAMESPACE_LABEL
)
ANSWER_TIME = Histogram(
    "outgate_review_answer_seconds",
    "Time from held to answered by a person.",
    _NAMESPACE_LABEL,
    buckets=(5, 15, 30, 60, 120, 300, 600, 900, 1800, 3600),
)
