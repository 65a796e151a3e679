"""The operator's Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)

ADMISSIONS = Counter(
    "outgate_operator_admissions", "Admission reviews answered.", ["webhook", "result"], registry=REGISTRY
)
ADMISSION_SECONDS = Histogram(
    "outgate_operator_admission_seconds", "Time to answer an admission review.", ["webhook"], registry=REGISTRY
)
FEEDS = Gauge("outgate_operator_feeds", "Sidecars connected to this replica's feed.", registry=REGISTRY)
POLICIES = Gauge("outgate_operator_policies", "Policies, by whether they are usable.", ["ready"], registry=REGISTRY)
UNCONFINED_PODS = Gauge(
    "outgate_operator_unconfined_pods",
    "Running pods that have a policy's service account or label, and no sidecar.",
    ["agent_namespace", "policy"],
    registry=REGISTRY,
)
CONFIRMED = Gauge(
    "outgate_operator_policies_confirmed_timestamp_seconds",
    "When the API server last confirmed this replica's policies.",
    registry=REGISTRY,
)
EXPIRY = Gauge(
    "outgate_operator_certificate_expiry_timestamp_seconds", "When a certificate expires.", ["of"], registry=REGISTRY
)
