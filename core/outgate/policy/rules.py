"""The base class of compiled rules, with the validation that all protocols share.

Matching has two stages. `matches_target` needs no body, and selects the rules worth parsing the content for.
`matches_part` then evaluates each part of that content. Each has a `_variant` form, which detects an action that avoids
a restrictive rule only by an encoding difference that some servers ignore.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

from outgate.action import Action, ActionPart, Scheme
from outgate.model.approvals import Approvals
from outgate.model.base import Class, Effect, parse_duration
from outgate.model.credentials import Credential
from outgate.model.rule import RuleSpec
from outgate.policy.findings import FindingCollector
from outgate.policy.hosts import parse_host_pattern, parse_network
from outgate.policy.paths import PathSet
from outgate.state import State

UNTRUSTED = "untrusted"


@dataclass(frozen=True)
class CompileContext:
    """The parts of a policy that a rule may refer to."""

    credentials: Mapping[str, Credential]
    approvals: Approvals


class Stage(NamedTuple):
    """One command of a pipeline, which the rules evaluate as if it were sent alone."""

    summary: str
    action: Action
    variant: object


class Rule:
    """A rule that matches by destination only, as a `tcp` rule does. Subclasses add conditions."""

    def __init__(
        self,
        spec: RuleSpec,
        scheme: Scheme,
        context: CompileContext,
        report: FindingCollector,
        *,
        credential: str | None = None,
        permits: str | None = "any traffic",
    ) -> None:
        """`permits` names what the rule allows beyond reading, or is None if it allows only reads."""
        self.name = spec.name
        self.group = spec.group or spec.name
        self.hint = ""
        self.field = report.field
        self.permits = permits
        self.effect = spec.effect
        self.denies = spec.effect is Effect.DENY
        self.class_ = spec.class_ or Class.READ
        self.hold_seconds = parse_duration(spec.hold or context.approvals.hold)
        self.deferred = False
        self.approval_grant = spec.approval_grant
        self.labels = frozenset(spec.labels if spec.trusted else (*spec.labels, UNTRUSTED))
        self.hosts = report.for_field("hosts").parse_items(
            spec.hosts, partial(parse_host_pattern, scheme=scheme, denies=self.denies)
        )
        self.networks = report.for_field("networks").parse_items(spec.networks, parse_network)
        self.paths: PathSet | None = None
        # Whether a later rule could be more permissive than this one.
        self.restricts = not self.denies and (
            self.effect is Effect.APPROVE or self.class_ is not Class.READ or bool(spec.labels)
        )
        self.credential = context.credentials.get(credential or "")

        if not spec.hosts:
            report.for_field("hosts").add_error(f'rule "{spec.name}" names no host; add one, such as api.example.com')
        if spec.networks and not any(host.wildcard for host in self.hosts):
            report.for_field("networks").add_error(
                f'rule "{spec.name}" has no wildcard host, and networks only widens wildcards; remove it'
            )
        if permits and spec.class_ is None and not self.denies:
            report.for_field("class").add_error(
                f'rule "{spec.name}" permits {permits}, so it must state its class '
                "(read, write, disclose or destructive)"
            )
        for field in ("networks", "hold", "labels", "trusted") if self.denies else ():
            if getattr(spec, field):
                report.for_field(field).add_error(f'rule "{spec.name}" denies, so {field} has no effect; remove it')
        if self.denies and spec.approval_grant:
            report.for_field("approvalGrant").add_error(f'rule "{spec.name}" denies, so it holds nothing; remove it')
        if self.denies and spec.class_:
            report.for_field("class").add_warning(f'rule "{spec.name}" denies whatever the class; remove it')
        if credential is not None:
            self._validate_credential(credential, context, report.for_field("credential"))

    def _validate_credential(self, name: str, context: CompileContext, report: FindingCollector) -> None:
        if self.credential is None:
            credential_names = ", ".join(context.credentials) or "none"
            report.add_error(f'"{name}" is not a credential; define it under credentials (defined: {credential_names})')
        elif self.denies:
            report.add_error(f'rule "{self.name}" denies, so it never sends "{name}"; remove the credential')
        elif any(host.host == "*" or (host.network and host.network.prefixlen == 0) for host in self.hosts):
            report.add_error(f'"{name}" would be sent to any host; replace * with the hosts that may have it')

    def matches_any_name(self, names: Sequence[str]) -> bool:
        return self.name in names or self.group in names

    @property
    def matches_all(self) -> bool:
        """Whether the rule matches every action to its hosts."""
        return True

    def get_variants(self, action: Action) -> Sequence[object]:
        """Return the possible interpretations of `action`, the literal one first. All must get one decision."""
        return (None,)

    def split_stages(self, action: Action, variant: object) -> Sequence[Stage]:
        """Return the stages of `action` if it is a pipeline of several."""
        return ()

    @property
    def connection_key(self) -> object:
        """A value that is equal for rules whose actions can share one login."""
        return self.credential

    def matches_target(self, action: Action, variant: object, state: State) -> bool:
        """Whether the rule matches the attributes of `action` that need no body."""
        return True

    def matches_target_variant(self, action: Action, variant: object, state: State) -> bool:
        """Whether some server would treat `action`, which fails `matches_target`, as one that passes it."""
        return False

    @cached_property
    def inspects_content(self) -> bool:
        """Whether `parse_parts` and `matches_part` must be called."""
        return False

    @property
    def is_typed(self) -> bool:
        """Whether the rule interprets parts, so that a `read` part may lower its class."""
        return self.inspects_content

    def parse_parts(self, action: Action, variant: object) -> Sequence[ActionPart]:
        """Return the parts of an action whose target matches. Raise `ActionRefusedError` or `BodyNeededError`."""
        return ()

    def matches_part(self, action: Action, variant: object, part: ActionPart | None, state: State) -> bool:
        """Whether the rule matches the content of `part`. Raise `ActionRefusedError` or `BodyNeededError`."""
        return True

    def matches_part_variant(self, action: Action, variant: object, part: ActionPart | None, state: State) -> bool:
        """Whether some server would treat `part`, which fails `matches_part`, as one that passes it."""
        return False

    def describe_mismatch(self, action: Action, variant: object, part: ActionPart | None, state: State) -> str:
        """Return why the rule did not match an action to one of its hosts, as the text after `Rule "name" `."""
        return "does not match"
