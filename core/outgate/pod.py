"""The constants and settings that admission and the sidecar share for an agent's pod."""

import msgspec

from outgate.task import Task

POLICY_LABEL = "outgate.dev/policy"
TASK_ANNOTATION = "outgate.dev/task"
# On a pod that audit mode admitted without a sidecar. The value is the cause.
NOT_RECORDED_ANNOTATION = "outgate.dev/not-recorded"

OPERATOR_AUDIENCE = "outgate-operator"
REVIEW_AUDIENCE = "outgate-review"
VAULT_AUDIENCE = "outgate-vault"
# The token for the API server, which admission mounts in the sidecar if a credential needs it.
API_TOKEN_FILE = "/var/run/outgate/tokens/kubernetes"

# The variable that holds `SidecarSettings` as JSON, for `outgate sidecar`.
SETTINGS_VARIABLE = "OUTGATE_SIDECAR"

# Captured TCP and DNS are redirected to these ports on loopback.
CAPTURE_PORT = 14801
DNS_PORT = 14853
# Connections to a policy's inbound ports are redirected here.
INBOUND_PORT = 14802
# Among a pod's inbound ports, this stands for every port outside `RESERVED_PORTS`, which audit mode keeps open.
ANY_PORT = 0
# Serves /metrics and /ready on every address.
METRICS_PORT = 14890
# Contains the ports above and the alias ports of probes.
RESERVED_PORTS = range(14800, 15000)

# DNS answers come from a block that is reserved for testing and never routed. It is outside the private and
# special-purpose ranges, which some agents' fetch tools reject.
SYNTHETIC_NETWORK = "44.128.0.0/16"
# The capture rules redirect TCP to this address even for the sidecar, which connects to it to verify them.
CAPTURE_PROBE_ADDRESS = "44.128.0.1"
# A pod with no IPv4 route uses the same addresses under NAT64's well-known prefix (RFC 6052).
SYNTHETIC_IPV6_PREFIX = "64:ff9b::"

INTERNAL_HOST = "outgate.internal"


class ServiceEndpoint(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """A service that the sidecar authenticates to. `ca` is PEM; without it the public CAs are trusted.

    If `ca_file` exists, it overrides `ca`. The policy feed keeps that file current.
    """

    url: str
    token_file: str
    ca: str | None = None
    ca_file: str | None = None


class OtlpEndpoint(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """A collector that accepts OTLP logs over HTTP."""

    url: str
    ca: str | None = None


class SidecarSettings(msgspec.Struct, frozen=True, kw_only=True, rename="camel", omit_defaults=True):
    """`state_dir` is private to the sidecar, which writes the files of `outgate.trust_config` to `trust_dir`."""

    policy: str
    state_dir: str
    trust_dir: str
    review: ServiceEndpoint
    feed: ServiceEndpoint | None = None
    vault: ServiceEndpoint | None = None
    task: Task = msgspec.field(default_factory=Task)
    # The reason that the session starts untrusted, such as "a persistent volume".
    untrusted_by: str | None = None
    inbound_ports: tuple[int, ...] = ()
    upstream_proxy: str | None = None
    # PEM that is trusted beside the public CAs.
    upstream_ca: str | None = None
    no_proxy: tuple[str, ...] = ()
    otlp: OtlpEndpoint | None = None
    # The pod's `terminationGracePeriodSeconds`: the longest time between SIGTERM and SIGKILL.
    grace_seconds: int = 4
