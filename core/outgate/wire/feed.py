"""The policy feed. The operator sends an `Envelope` on connection, on each change and at each heartbeat."""

import msgspec

PATH = "/v1/feed/{policy}"
ENVELOPE_VERSION = 1

# What `requires` may list.
CEILING_HOLDS = "ceiling-holds"
FEATURES = frozenset({CEILING_HOLDS})


class Envelope(msgspec.Struct, frozen=True, kw_only=True):
    """No field ever changes, and unknown ones are ignored, so that a sidecar of any age reads a lock.

    `revision` is the policy's resourceVersion, or for a deleted policy that of the operator's cache. A
    sidecar ignores an envelope below the highest received, so a lagging replica causes no rollback.
    `lease` is in seconds. `requires` lists features without which the manifest must not be used.
    `manifest` is a `Spec`, with presets expanded and each `upstreamCA.configMap` turned into `pem`. It is
    empty in a heartbeat, which renews the lease of the same revision, and may be when `locked` is set.
    `ca` is the CAs of the operator and review, and `proxy_login` the company proxy's `user:password`.
    `source` accompanies a manifest, and is the JSON of a `PolicySource`.
    `stopped_by` names the ceilings because of which `locked` is set.
    `metering` has the parts of the spec that an older sidecar may ignore; see `loader.manifests`.
    """

    version: int = ENVELOPE_VERSION
    uid: str
    generation: int
    revision: int
    locked: bool
    lease: float
    requires: tuple[str, ...] = ()
    manifest: str = ""
    ca: str = ""
    proxy_login: str = ""
    stopped_by: tuple[str, ...] = ()
    metering: str = ""
    source: str = ""
