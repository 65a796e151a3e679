"""Comparison of the CAs that a recorded policy trusted with those of another policy.

Records omit the server's certificate, so the effect of a change is unknown. It can matter in two cases: the server was
trusted and a CA is removed, or it was not trusted and a CA is added.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from outgate.model.http import UpstreamCA
from outgate.policy.policy import Policy
from outgate.wire.policies import PolicyDocument

_PUBLIC_CAS = "public"
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----([^-]*+)")


def iterate_cas(spec: Mapping[str, Any] | None) -> Iterator[tuple[str | None, dict[str, str]]]:
    """Yield `(rule name, upstreamCA)` from a serialized spec. The name is None for the policy's own."""
    spec = spec or {}
    for owner in (spec, *(spec.get("http") or ()), *(spec.get("postgres") or ())):
        if ca := owner.get("upstreamCA"):
            yield owner.get("name"), ca


def _get_anchors(rule_pem: str | None, policy_pem: str | None) -> set[str]:
    """A rule's CAs replace the public ones, and the policy's are added to them."""
    pem = rule_pem or policy_pem or ""
    certificates = {"".join(text.split()) for text in _CERTIFICATE.findall(pem) or [pem] if text}
    return certificates if rule_pem else {_PUBLIC_CAS, *certificates}


class CaComparison:
    def __init__(self, recorded: PolicyDocument, policy: Policy) -> None:
        self._policy = policy
        self._cas_by_rule = {
            rule.name: rule.upstream_ca for rules in (policy.spec.http, policy.spec.postgres) for rule in rules
        }
        self._recorded_pems = {name: ca.get("pem") for name, ca in iterate_cas(recorded.effective)}
        self._pems_by_config_map = {
            ca.get("configMap"): self._recorded_pems.get(name) for name, ca in iterate_cas(recorded.source.spec)
        }

    def describe_change(self, recorded_rule: str | None, rule: str | None, *, was_trusted: bool) -> str | None:
        """Describe a change that can alter whether the server of one action is trusted, or return None."""
        before = _get_anchors(recorded_rule and self._recorded_pems.get(recorded_rule), self._recorded_pems.get(None))
        rule_ca = self._cas_by_rule.get(rule or "")
        after = _get_anchors(self._resolve_pem(rule_ca), self._resolve_pem(self._policy.spec.upstream_ca))
        if was_trusted and before - after:
            return "upstreamCA changed: a CA is no longer trusted, and the server's certificate was not kept"
        if not was_trusted and after - before:
            return "upstreamCA changed: a CA is added, and the certificate that was refused was not kept"
        return None

    def _resolve_pem(self, ca: UpstreamCA | None) -> str | None:
        """A ConfigMap is assumed to be unchanged. The name of one that was not recorded represents its CAs."""
        return (ca.pem or self._pems_by_config_map.get(ca.config_map) or ca.config_map) if ca else None
