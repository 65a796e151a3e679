"""A compiled HTTP rule."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from outgate.action import ActionPart
from outgate.model.base import Effect
from outgate.model.credentials import combine_credentials
from outgate.model.http import HttpRule, UpstreamCA
from outgate.policy.findings import FindingCollector
from outgate.policy.paths import PathSet, validate_path_pattern
from outgate.policy.rules import CompileContext, Rule
from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.body_editing import BodyEditor
from outgate.protocols.http.matchers import Condition, Matcher, MatcherKind
from outgate.protocols.http.matchers.graphql import GraphqlMatcher
from outgate.protocols.http.matchers.normalization import KeySet, collect_keys
from outgate.protocols.http.matchers.registry import MATCHER_KINDS
from outgate.protocols.http.variants import NEVER_FORWARDED, RequestVariant, get_request_variants
from outgate.reasons import ActionRefusedError, Reason
from outgate.state import State

READ_METHODS = frozenset({"GET", "HEAD"})


def _parse_method(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z-]{1,20}|\*", text):
        raise ValueError(f'"{text}" is not a method; write one to an item, as in [GET, POST]')
    if text.upper() in NEVER_FORWARDED:
        raise ValueError(f'"{text}" is never forwarded; remove it')
    return text.upper()


def _build_conditions(spec: HttpRule, kind: MatcherKind[Any] | None, report: FindingCollector) -> list[Condition]:
    """Compile `when` and `schema`. Their modules are imported on demand, because each loads a large library."""
    conditions: list[Condition] = []
    query_keys = KeySet(())
    if spec.when is not None:
        from outgate.protocols.http.matchers.cel import CelCondition

        conditions.append(
            when := CelCondition(spec.when, kind, report.for_field("when"), has_schema=spec.schema is not None)
        )
        query_keys = when.query_keys
    if spec.schema is not None:
        from outgate.protocols.http.matchers.schema import SchemaCondition

        conditions.insert(0, SchemaCondition(spec.schema, query_keys, report.for_field("schema")))
    return conditions


def is_certificate(pem: str) -> bool:
    from cryptography.x509 import load_pem_x509_certificates

    try:
        return bool(load_pem_x509_certificates(pem.encode()))
    except ValueError:
        return False


def validate_ca(ca: UpstreamCA, report: FindingCollector) -> None:
    if (ca.pem is None) == (ca.config_map is None):
        report.add_error("set exactly one of pem and configMap")
    elif ca.pem is not None and not is_certificate(ca.pem):
        report.for_field("pem").add_error("this is not a certificate; paste it from -----BEGIN CERTIFICATE----- on")


def _with_variant_method(action: HttpAction, variant: RequestVariant) -> HttpAction:
    return action if variant[0] == action.method else replace(action, method=variant[0])


class CompiledHttpRule(Rule):
    def __init__(self, spec: HttpRule, context: CompileContext, report: FindingCollector) -> None:
        denies = spec.effect is Effect.DENY
        kinds = [kind for kind in MATCHER_KINDS if kind.get_spec(spec) is not None]
        if len(kinds) > 1:
            names = " and ".join(kind.name for kind in kinds)
            report.add_error(f'rule "{spec.name}" has {names}; give each a rule of its own')
        self.spec = spec
        self.matcher_kind = kind = kinds[0] if kinds else None
        self.matcher: Matcher | None = None
        self._variant_matcher: Matcher | None = None
        if kind:
            self.matcher = kind.build(kind.get_spec(spec), spec.effect, report.for_field(kind.name))
            if spec.effect is Effect.APPROVE and not kind.checks_variants:
                self._variant_matcher = kind.build(kind.get_spec(spec), Effect.DENY, FindingCollector())
        self.conditions = _build_conditions(spec, kind, report)
        self._matcher_supports_upgrade = kind is not None and kind.supports_upgrade

        self.methods: frozenset[str] | None = None
        if spec.methods is not None:
            methods = frozenset(report.for_field("methods").parse_items(spec.methods, _parse_method))
            self.methods = None if "*" in methods else methods
        elif not denies:
            self.methods = kind.default_methods if kind else READ_METHODS
        if denies and self.methods and "GET" in self.methods:
            self.methods |= READ_METHODS

        super().__init__(spec, "https", context, report, permits=self._describe_permissions())
        self._compile_credentials(context, report)
        self.deferred, self.hint = spec.deferred, spec.hint
        self._variant_paths = None
        if path_specs := spec.paths or (kind.default_paths if kind and not denies else None):
            patterns = report.for_field("paths").parse_items(path_specs, validate_path_pattern)
            self.paths = PathSet(patterns, normalized=denies)
            self._variant_paths = PathSet(patterns, normalized=True)
        # Like a deny rule, an approve rule checks every method and path unless its spec lists them. Outside the
        # matcher's defaults it permits nothing, and only prevents a later rule from allowing the same calls.
        self._permitted_methods, self._permitted_paths = self.methods, self.paths
        if self._variant_matcher and spec.methods is None:
            self.methods = None
        if self._variant_matcher and spec.paths is None:
            self.paths = self._variant_paths = None
        self._validate_spec(spec, report)

    def _compile_credentials(self, context: CompileContext, report: FindingCollector) -> None:
        spec, members = self.spec, []
        for name in spec.get_credential_names():
            self.credential = context.credentials.get(name)
            self._validate_credential(name, context, report.for_field("credential"))
            members += [self.credential] if self.credential else []
        self.credential = combine_credentials(tuple(members))
        reads_body = any(condition.reads_body for condition in self.conditions)
        self.body_editor = None
        if members or spec.keep_tools is not None:
            self.body_editor = BodyEditor(members, spec.keep_tools, rule_reads_body=reads_body)

    def _describe_permissions(self) -> str | None:
        if self.spec.upgrade:
            return "WebSocket"
        if self.matcher:
            return self.matcher.permits
        return "any method" if self.methods is None else ", ".join(sorted(self.methods - READ_METHODS)) or None

    def _validate_spec(self, spec: HttpRule, report: FindingCollector) -> None:
        rule = f'rule "{spec.name}"'
        for field in ("methods", "paths", "credential"):
            if getattr(spec, field) == ():
                report.for_field(field).add_error(f"{rule} has an empty list; add an item or remove {field}")
        if spec.upstream_ca and self.denies:
            report.for_field("upstreamCA").add_error(f"{rule} denies, so upstreamCA has no effect; remove it")
        elif spec.upstream_ca:
            validate_ca(spec.upstream_ca, report.for_field("upstreamCA"))
        reads_body = any(condition.reads_body for condition in self.conditions)
        if spec.upgrade and (reads_body or spec.deferred or (self.matcher and not self._matcher_supports_upgrade)):
            report.for_field("upgrade").add_error(
                f"{rule} cannot inspect or defer WebSocket messages; give upgrade its own rule"
            )
        if spec.meter and (self.denies or spec.upgrade or self.matcher):
            report.for_field("meter").add_error(
                f"{rule} denies, upgrades or has a typed matcher, so it has no model calls to count; remove meter"
            )
        every_use = self.credential is not None and self.credential.approval == "everyUse"
        if spec.deferred and spec.effect is not Effect.APPROVE and not every_use:
            report.for_field("deferred").add_error(f"{rule} holds nothing; add effect: approve")

    @property
    def matches_all(self) -> bool:
        return self.methods is None and self.paths is None and not self.inspects_content and not self.spec.upgrade

    @cached_property
    def inspects_content(self) -> bool:
        return self.matcher is not None or bool(self.conditions)

    @property
    def is_typed(self) -> bool:
        return self.matcher is not None

    get_variants = staticmethod(get_request_variants)  # type: ignore[assignment]

    def matches_target(self, action: Any, variant: Any, state: State) -> bool:
        method, path = variant
        if self.methods is not None and method not in self.methods:
            return False
        if self.paths is not None and not self.paths.matches(path, state.task.params):
            return False
        if self.denies:
            return bool(action.upgrade) or not self.spec.upgrade
        return self.spec.upgrade or not action.upgrade

    def matches_target_variant(self, action: Any, variant: Any, state: State) -> bool:
        method, path = variant
        if self.methods is not None and method not in self.methods:
            return False
        if self._variant_paths is not None and not self._variant_paths.matches(path, state.task.params):
            return False
        if action.upgrade and not self.spec.upgrade:
            # A WebSocket has its own class, but must not bypass an approval or a label.
            is_restrictive = self.effect is Effect.APPROVE or bool(self.spec.labels)
            return is_restrictive and (
                not self._matcher_supports_upgrade or self._matches_any_part_variant(action, variant)
            )
        return True

    def parse_parts(self, action: Any, variant: Any) -> Sequence[ActionPart]:
        return self.matcher.parse_parts(_with_variant_method(action, variant), variant[1]) if self.matcher else ()

    def matches_part(self, action: Any, variant: Any, part: ActionPart | None, state: State) -> bool:
        if part is not None and part.handle and not self.denies and not self._may_own_handle(action, part, state):
            return False
        if self.matcher and (part is None or not self.matcher.matches(part)):
            return False
        if self._variant_matcher and self._describe_target_mismatch(variant, state):
            return False
        return self._find_failed_condition(action, variant, part, state) is None

    def matches_part_variant(self, action: Any, variant: Any, part: ActionPart | None, state: State) -> bool:
        if self.matcher is None or self._variant_matcher is None:
            return False
        if part is None:
            return self._matches_any_part_variant(action, variant)
        is_exact_match = self.matcher.matches(part) and not self._describe_target_mismatch(variant, state)
        return self._variant_matcher.matches(part) and not is_exact_match

    def describe_mismatch(self, action: Any, variant: Any, part: ActionPart | None, state: State) -> str:
        if mismatch := self._describe_target_mismatch(variant, state):
            return mismatch
        if action.upgrade and not self.spec.upgrade:
            return "does not set upgrade: true"
        if isinstance(self.matcher, GraphqlMatcher) and (mismatch := self.matcher.describe_unlisted_field(part)):
            return mismatch
        failed_condition = None
        if self.matcher is None or (part is not None and self.matcher.matches(part)):
            failed_condition = self._find_failed_condition(action, variant, part, state)
        return (
            failed_condition.describe_mismatch(self.edit_request(action))
            if failed_condition
            else f"does not permit {part.summary if part else 'this kind of request'}"
        )

    def edit_request(self, action: HttpAction) -> HttpAction:
        """Return the request as this rule sends it, which is what its conditions evaluate."""
        return action.parse_once(self.body_editor.edit_request) if self.body_editor else action

    def _may_own_handle(self, action: HttpAction, part: ActionPart, state: State) -> bool:
        """Whether this rule may have permitted the call of `part.handle`. Only that rule evaluates follow-ups."""
        owner = state.memory.handles.get_owner(action.destination, part.handle) if state.memory else None
        if owner is None and part.needs_owner and self.matcher and self.matcher.matches(part):
            detail = f"No call of this session is known to have started the {part.handle[:100]!a}. Call the tool again."
            raise ActionRefusedError(Reason.UNINSPECTABLE, detail)
        return owner is None or owner.rule_name == self.name

    def _describe_target_mismatch(self, variant: RequestVariant, state: State) -> str | None:
        method, path = variant
        if self._permitted_paths is not None and not self._permitted_paths.matches(path, state.task.params):
            return f"covers only the paths {', '.join(self._permitted_paths.patterns[:8])}"
        if self._permitted_methods is not None and method not in self._permitted_methods:
            return f"permits only {', '.join(sorted(self._permitted_methods))}"
        return None

    def _matches_any_part_variant(self, action: HttpAction, variant: RequestVariant) -> bool:
        matcher = self._variant_matcher or self.matcher
        return matcher is not None and any(
            map(matcher.matches, matcher.parse_parts(_with_variant_method(action, variant), variant[1]))
        )

    def _find_failed_condition(
        self, action: HttpAction, variant: RequestVariant, part: ActionPart | None, state: State
    ) -> Condition | None:
        # A handshake, a listing or a follow-up has no arguments for a condition on the call to evaluate.
        has_no_arguments = (
            self.matcher is not None and part is not None and (part.preliminary or part.follow_up) and not self.denies
        )
        input_keys = collect_keys(list(part.payload.inputs)) if part and self.matcher else ()
        for condition in self.conditions:
            for key in filter(condition.reads_key, input_keys if condition.reads_call else ()):
                detail = f"A rule judges {key[:64]!a} in a call's arguments, and this message sets it outside them."
                raise ActionRefusedError(Reason.AMBIGUOUS, detail)
            if has_no_arguments and condition.reads_call:
                continue
            if not condition.evaluate(
                _with_variant_method(self.edit_request(action), variant), variant[1], part, state
            ):
                return condition
        return None
