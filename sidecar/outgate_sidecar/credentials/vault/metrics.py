"""Prometheus metrics of requests to Vault."""

from prometheus_client import Counter, Gauge, Histogram

REQUESTS = Counter("outgate_vault_requests", "Requests to Vault.", ["operation", "outcome"])
REQUEST_DURATION = Histogram(
    "outgate_vault_request_seconds", "How long Vault took to answer.", buckets=(0.005, 0.025, 0.1, 0.5, 2.5, 10)
)
REACHABLE = Gauge("outgate_vault_reachable", "Whether Vault answered the last request.")
SEALED = Gauge("outgate_vault_sealed", "Whether Vault was sealed when it last answered.")
