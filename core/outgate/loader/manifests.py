"""The encoding of a compiled spec in the policy feed.

A sidecar locks a policy whose manifest has a field that it does not know. Every model preset sets `meter`,
every preset `hint`, and a ceiling can add `prices`, so those travel beside the manifest, where 0.1.0 ignores them.
A budget of tokens or cost stays in the manifest, and locks a sidecar that cannot enforce it.

An `allowedHosts` that only audit mode needs travels beside the manifest too, together with that mode. A sidecar that
ignores both enforces the policy's rules, which are within the ceiling.
"""

import msgspec
from msgspec.structs import replace

from outgate.model.ceiling import HostAllowlist
from outgate.model.prices import ModelApi, ModelPrice
from outgate.model.spec import Spec
from outgate.wire.feed import Envelope


class _Metering(msgspec.Struct, frozen=True):
    meters: dict[str, ModelApi]
    prices: tuple[ModelPrice, ...]
    hints: dict[str, str]
    audit_allowlists: tuple[HostAllowlist, ...] = ()


def encode_manifest(spec: Spec) -> tuple[str, str]:
    """Return the values of `Envelope.manifest` and `Envelope.metering`."""
    meters = {rule.name: rule.meter for rule in spec.http if rule.meter}
    hints = {rule.name: rule.hint for rule in spec.http if rule.hint}
    manifest = replace(spec, prices=(), http=tuple(replace(rule, meter=None, hint="") for rule in spec.http))
    allowlists = spec.ceiling_hosts if all(allowlist.is_for_audit_mode for allowlist in spec.ceiling_hosts) else ()
    if allowlists:
        manifest = replace(manifest, mode="enforce", ceiling_hosts=())
    metering = (
        msgspec.json.encode(_Metering(meters, spec.prices, hints, allowlists)) if meters or hints or allowlists else b""
    )
    return msgspec.json.encode(manifest).decode(), metering.decode()


def decode_manifest(envelope: Envelope) -> Spec:
    """Raise `msgspec.DecodeError` if `envelope` has a field that this release does not know."""
    spec = msgspec.json.decode(envelope.manifest, type=Spec)
    if not envelope.metering:
        return spec
    metering = msgspec.json.decode(envelope.metering, type=_Metering)
    if metering.audit_allowlists:
        spec = replace(spec, mode="audit", ceiling_hosts=metering.audit_allowlists)
    rules = tuple(
        replace(rule, meter=metering.meters.get(rule.name), hint=metering.hints.get(rule.name, ""))
        for rule in spec.http
    )
    return replace(spec, prices=metering.prices, http=rules)
