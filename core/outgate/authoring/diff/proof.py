"""Finds the regions in which a candidate policy is not proven to permit at most what a baseline does.

The proof for a permitting region has two steps. A region of the baseline must include it, on terms that are no
narrower. Then each region of the baseline that takes precedence there must either have such terms too, or still take
precedence in the candidate.

An action with several variants or parts is compared by each of them. If two rules are merged, a request that spans both
is no longer refused as `ambiguous`, and that is no widening: the baseline permits everything that it can mean.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from outgate.authoring import actions
from outgate.authoring.diff.fields import FieldChange
from outgate.authoring.diff.patterns import CONDITIONS, has_case_variant
from outgate.authoring.diff.regions import ANY_METHOD, Region, RegionIndex, RuleProfile
from outgate.authoring.diff.terms import Terms, build_default_terms, compare_terms
from outgate.model.base import Class
from outgate.policy.policy import Policy
from outgate.protocols.http.unmatched import decide_unmatched_request


class SplitPolicy(NamedTuple):
    policy: Policy
    regions: Sequence[Region]


class Doubt(NamedTuple):
    """In `region`, or its overlap with the baseline's `other`, the candidate may permit more.

    `changes` has the terms that differ, if both policies permit the actions.
    """

    region: Region
    other: Region | None = None
    changes: Sequence[FieldChange] = ()


class InclusionProver:
    def __init__(self, baseline: SplitPolicy, candidate: SplitPolicy) -> None:
        self._baseline, self._candidate = baseline, candidate
        self._baseline_index, self._candidate_index = RegionIndex(baseline.regions), RegionIndex(candidate.regions)
        self._unchanged = _match_unchanged_regions(baseline.regions, candidate.regions)
        matched = set(self._unchanged.values())
        self._displaced = [region for region in baseline.regions if region not in matched]
        self._displaced_index = RegionIndex(self._displaced)

    def find_doubts(self) -> Iterator[Doubt]:
        for region in self._candidate.regions:
            if not region.profile.rule.denies:
                yield from self._check_region(region)
        for region in self._displaced:
            yield from self._check_fallback(region)

    def find_default_changes(self) -> Iterator[FieldChange]:
        """Yield the flows that no longer apply to an action that matches no rule in either policy."""
        if all(self._permits_unmatched(side, "http") for side in (self._baseline, self._candidate)):
            for class_ in Class:
                before, after = (build_default_terms(side.policy, class_) for side in (self._baseline, self._candidate))
                yield from compare_terms(self._baseline.policy, before, after._replace(fields=before.fields), "http")

    def _check_region(self, region: Region) -> Iterator[Doubt]:
        profile, cover = region.profile, self._unchanged.get(region)
        # An unchanged region keeps its order among the other unchanged ones, so only the rest can matter.
        others = (self._displaced_index if cover else self._baseline_index).find_overlapping(region)
        if cover and not others:
            return
        preceding = [
            other for other in self._candidate_index.find_overlapping(region) if other.profile.index < profile.index
        ]
        if any(_takes_over(other, region, is_shadow=True) for other in preceding):
            return
        if cover is None:
            cover = next((other for other in others if not other.profile.rule.denies and other.includes(region)), None)
            if cover:
                changes = self._compare_regions(cover, region)
            elif self._baseline.policy.spec.mode == "audit":
                changes = self._compare_with_default(region, self._baseline)
            else:
                yield Doubt(region)
                return
            if changes:
                yield Doubt(region, cover, changes)
        for other in others:
            if other is cover or (cover and not _takes_precedence(other.profile, cover.profile)):
                continue
            if cover and other.profile is cover.profile and other.host == cover.host:
                continue
            is_later = cover is not None and other.profile.index > cover.profile.index
            if self._is_preserved(other, None if is_later else profile.index):
                continue
            if other.profile.rule.denies or _may_refuse(other.profile, profile):
                yield Doubt(region, other)
            elif changes := self._compare_regions(other, region):
                yield Doubt(region, other, changes)

    def _check_fallback(self, region: Region) -> Iterator[Doubt]:
        """Check the actions of a baseline's region that may now match no rule of their protocol."""
        profile = region.profile
        permits_unmatched = self._permits_unmatched(self._candidate, profile.protocol)
        # A `tcp` rule passes unread whatever no other protocol has a rule for.
        tunnels = [
            other
            for other in (self._candidate_index.find_by_host(region) if self._candidate.policy.rules["tcp"] else ())
            if other.profile.protocol == "tcp" != profile.protocol
            and not other.profile.rule.denies
            and region.host.port in (None, other.host.port)
        ]
        if profile.rule.denies and profile.protocol == "tcp":  # It also applies to the target of an SSH forward.
            tunnels += (other for other in self._candidate.regions if _permits_forward(other.profile))
        if not (permits_unmatched or tunnels) or self._is_preserved(region, None):
            return
        yield from (Doubt(tunnel, region) for tunnel in tunnels)
        if not permits_unmatched:
            return
        if profile.rule.denies or profile.rule.inspects_content:
            yield Doubt(region, region)
        elif changes := self._compare_with_default(region, self._candidate):
            yield Doubt(region, region, changes)

    def _is_preserved(self, region: Region, before_index: int | None) -> bool:
        """Whether a region of the candidate, earlier than `before_index`, decides all actions of `region`."""
        return any(
            (before_index is None or other.profile.index < before_index) and _takes_over(other, region, is_shadow=False)
            for other in self._candidate_index.find_overlapping(region)
        )

    def _compare_regions(self, baseline: Region, candidate: Region) -> list[FieldChange]:
        before, after = baseline.profile, candidate.profile
        terms = after.terms
        if before.matcher != after.matcher and not after.matcher:
            terms = terms._replace(flows=(*terms.flows, *(flow._replace(class_=Class.READ) for flow in terms.flows)))
        changes = self._compare(before.terms, terms, after)
        is_plain_read = before.terms.class_ is Class.READ and before.terms.fields["effect"] == "allow"
        if after.matcher not in (None, before.matcher) and not is_plain_read:
            # A matcher lets handshakes and other reading parts pass as reads.
            changes.append(FieldChange("unknown", "matcher", before.matcher, after.matcher))
        is_named = any(not host.wildcard and host.includes(candidate.host) for host in before.rule.hosts)
        if baseline.host.wildcard and not candidate.host.wildcard and not is_named:
            field = "host (only a named host may have a private address)"
            changes.append(FieldChange("unknown", field, baseline.host.host, candidate.host.host or "a network"))
        return changes

    def _compare(self, baseline: Terms, candidate: Terms, profile: RuleProfile) -> list[FieldChange]:
        return compare_terms(self._baseline.policy, baseline, candidate, profile.protocol)

    @staticmethod
    def _permits_unmatched(side: SplitPolicy, protocol: str) -> bool:
        spec = side.policy.spec
        return spec.mode == "audit" or (spec.default_effect != "deny" and protocol == "http")

    def _compare_with_default(self, region: Region, side: SplitPolicy) -> list[FieldChange]:
        """Compare the terms of `region` with those that the other policy, `side`, gives to unmatched actions."""
        profile = region.profile
        changes: dict[str, FieldChange] = {}
        for class_ in _get_default_classes(side.policy, region):
            terms = build_default_terms(side.policy, class_), profile.terms
            before, after = terms if side is self._baseline else terms[::-1]
            if side is self._baseline and profile.matcher:
                # A matcher lowers the class of a part that only reads, so only the flows of a read are sure to apply.
                flows = tuple(flow._replace(class_=None) for flow in after.flows if flow.class_ is Class.READ)
                after = after._replace(flows=flows)
            changes |= {change.field: change for change in self._compare(before, after, profile)}
        return list(changes.values())


def _get_default_classes(policy: Policy, region: Region) -> list[Class]:
    if region.profile.protocol != "http":
        return [Class.WRITE]
    methods = ("GET", "POST", "DELETE") if region.method == ANY_METHOD else (region.method,)
    requests = [actions.build_request(method, "wss://x" if region.upgrade else "https://x") for method in methods]
    if policy.spec.mode == "audit":
        return [request.get_default_class() for request in requests]
    return [decide_unmatched_request(request).class_ or Class.READ for request in requests]


def _match_unchanged_regions(baseline: Sequence[Region], candidate: Sequence[Region]) -> dict[Region, Region]:
    """Map regions of `candidate` to equal ones of `baseline`, such that the mapping preserves their order."""
    by_key = {(region.profile.key, *region[1:]): region for region in reversed(baseline)}
    unchanged: dict[Region, Region] = {}
    last_matches: dict[str, tuple[int, int]] = {}
    for region in candidate:
        if match := by_key.get((region.profile.key, *region[1:])):
            indexes = match.profile.index, region.profile.index
            last_indexes = last_matches.get(region.profile.protocol, (-1, -1))
            if indexes == last_indexes or (indexes[0] > last_indexes[0] and indexes[1] > last_indexes[1]):
                unchanged[region] = match
                last_matches[region.profile.protocol] = indexes
    return unchanged


def _permits_forward(profile: RuleProfile) -> bool:
    return "forward" in profile.content and not profile.rule.denies


def _takes_precedence(profile: RuleProfile, cover: RuleProfile) -> bool:
    """After a rule that reads the content, a later matcher still parses the request, and may refuse it."""
    parses_too = cover.rule.inspects_content and profile.matcher not in (None, cover.matcher)
    return profile.index <= cover.index or parses_too or has_case_variant(profile.content, cover.content)


def _takes_over(outer: Region, inner: Region, *, is_shadow: bool) -> bool:
    """Whether `outer` matches every action of `inner`. With `is_shadow`, both are regions of the same policy."""
    profile, inner_profile = outer.profile, inner.profile
    if profile.other_fields not in ({}, inner_profile.other_fields) or not outer.includes(inner):
        return False
    if is_shadow:
        return True
    if inner_profile.rule.denies:
        return profile.rule.denies and (profile.rule.matches_all or not inner_profile.rule.matches_all)
    if profile.rule.denies:
        return not any(inner_profile.unbounded)
    keeps_bounds = all(new >= old for new, old in zip(profile.unbounded, inner_profile.unbounded, strict=True))
    # By its terms, a PostgreSQL rule also refuses statements that it only partly lists.
    keeps_refusals = profile.protocol != "postgres" or profile.terms == inner_profile.terms
    return keeps_bounds and keeps_refusals and profile.matcher == inner_profile.matcher


def _may_refuse(profile: RuleProfile, later: RuleProfile) -> bool:
    """Whether the rule can refuse an action that it does not match, and that the rule `later` does not refuse."""
    has_condition = any(profile.content.get(name) not in (None, later.content.get(name)) for name in CONDITIONS)
    has_condition = has_condition or has_case_variant(profile.content, later.content)
    return profile.protocol == "postgres" or has_condition or profile.matcher not in (None, later.matcher)
