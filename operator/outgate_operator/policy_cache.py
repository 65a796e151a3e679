"""The replica's in-memory cache of compiled policies. No I/O."""

import asyncio
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property

import msgspec

from outgate.loader.ceilings import CeilingResult, apply_ceilings
from outgate.loader.documents import load_spec, resolve_cas
from outgate.loader.lint import lint_policy
from outgate.loader.manifests import encode_manifest
from outgate.model.spec import Spec
from outgate.policy.findings import PolicyError
from outgate.presets.shared import SharedPresets
from outgate.wire.feed import CEILING_HOLDS
from outgate.wire.policies import MAX_DOCUMENT_BYTES, encode_source
from outgate_operator.pods.pod_spec import Json, get_object
from outgate_operator.resource_cache import CeilingEntry, ResourceCache, get_labels, get_revision, parse_preset

PolicyKey = tuple[str, str]
ConfigMaps = Mapping[str, Mapping[str, str] | None]


def get_policy_key(raw: Json) -> PolicyKey:
    return raw["metadata"]["namespace"], raw["metadata"]["name"]


def get_preset_names(raw: Json) -> set[str]:
    """Return the presets that a policy names. It may be invalid."""
    spec = raw.get("spec")
    rule_lists = [spec.get("http"), spec.get("ssh")] if isinstance(spec, dict) else []
    rules = (rule for rules in rule_lists if isinstance(rules, list) for rule in rules)
    return {str(rule["preset"]) for rule in rules if isinstance(rule, dict) and "preset" in rule}


@dataclass(frozen=True)
class PolicyEntry:
    """An AgentPolicy object and the result of compiling it.

    `spec` is the policy as written. `manifest` is its JSON with `ceilings` applied and `config_maps` inlined. If
    `error` is set, `manifest` is empty and `error_reason` is the reason of the Ready condition. If both `error` and
    `manifest` are empty, the ConfigMaps have not been read yet. `lock_causes` has the first error by the name of each
    ceiling that stops the policy.
    """

    raw: Json
    spec: Spec | None
    warnings: tuple[str, ...] = ()
    config_maps: ConfigMaps | None = None
    manifest: str = ""
    metering: str = ""
    error: str = ""
    error_reason: str = ""
    ceilings: tuple[CeilingEntry, ...] = ()
    effects: tuple[str, ...] = ()
    preset_rule_names: frozenset[str] = frozenset()
    lock_causes: Mapping[str, str] = field(default_factory=dict)
    restricting_ceilings: frozenset[str] = frozenset()

    @classmethod
    def compile(cls, raw: Json, presets: SharedPresets | None = None, *, lint: bool = False) -> PolicyEntry:
        try:
            policy = load_spec(raw.get("spec"), presets)
        except PolicyError as error:
            return cls(raw, None, error=str(error), error_reason="Invalid")
        return cls(
            raw,
            policy.spec,
            tuple(map(str, lint_policy(policy) if lint else policy.warnings)),
            preset_rule_names=policy.preset_rule_names,
        )

    @property
    def locked(self) -> bool:
        """Whether pods are denied everything. An `error` locks, since the last valid version may permit more."""
        return get_object(self.raw, "spec").get("locked") is True or bool(self.error)

    @property
    def is_audit_mode_forbidden(self) -> bool:
        """Whether the policy asks for audit mode and a ceiling, or one that cannot be read, overrides that."""
        is_forbidden = any(entry.ceiling is None or entry.ceiling.spec.forbid_audit_mode for entry in self.ceilings)
        return is_forbidden and self.spec is not None and self.spec.mode == "audit"

    @property
    def pod_spec(self) -> Spec | None:
        """`spec` with the mode that is in effect, which decides what admission leaves in a pod."""
        return (
            msgspec.structs.replace(self.spec, mode="enforce")
            if self.spec and self.is_audit_mode_forbidden
            else self.spec
        )

    @property
    def config_map_names(self) -> set[str]:
        cas = (
            [rule.upstream_ca for rules in (self.spec.http, self.spec.postgres) for rule in rules] if self.spec else []
        )
        cas.append(self.spec.upstream_ca if self.spec else None)
        return {ca.config_map for ca in cas if ca and ca.config_map}

    @property
    def required_features(self) -> tuple[str, ...]:
        has_threshold = any(entry.ceiling and entry.ceiling.spec.approval_above for entry in self.ceilings)
        return (CEILING_HOLDS,) if has_threshold else ()

    @cached_property
    def source(self) -> str:
        """The JSON of the `PolicySource`, or none if the envelope has no capacity for it."""
        ceilings = {entry.ceiling.name: entry.ceiling.spec for entry in self.ceilings if entry.ceiling}
        source = encode_source(get_object(self.raw, "spec"), ceilings)
        return source if len(source) + len(self.manifest) < MAX_DOCUMENT_BYTES else ""

    def with_config_maps(self, config_maps: ConfigMaps) -> PolicyEntry:
        return self if config_maps == self.config_maps else replace(self, config_maps=config_maps)._build_manifest()

    def with_ceilings(self, ceilings: tuple[CeilingEntry, ...]) -> PolicyEntry:
        return self if ceilings == self.ceilings else replace(self, ceilings=ceilings)._build_manifest()

    def apply_ceilings(self) -> CeilingResult:
        ceilings = (entry.ceiling for entry in self.ceilings if entry.ceiling)
        return apply_ceilings(self.spec or Spec(), self.raw["metadata"]["namespace"], ceilings, self.preset_rule_names)

    def _build_manifest(self) -> PolicyEntry:
        if self.spec is None:
            return self
        result = self.apply_ceilings()
        cleared = replace(
            self,
            manifest="",
            error="",
            error_reason="",
            effects=tuple(map(str, result.effects)),
            lock_causes={name: str(errors[0]) for name, errors in result.locks.items()},
            restricting_ceilings=frozenset(result.restrictions),
        )
        if errors := [*filter(None, (entry.error for entry in self.ceilings)), *map(str, result.locking_errors)]:
            return replace(cleared, error="; ".join(errors), error_reason="Ceiling")
        if self.config_maps is None:
            return cleared
        try:
            manifest, metering = encode_manifest(resolve_cas(result.spec, self.config_maps.get))
            return replace(cleared, manifest=manifest, metering=metering)
        except PolicyError as error:
            return replace(cleared, error=str(error), error_reason="UnusableConfigMap")


class PolicyCache:
    """Compiled policies by namespace and name, recompiled when a ceiling, a preset or a namespace changes.

    `revision` is the highest observed `resourceVersion`. `dirty_keys` holds the policies whose ConfigMaps and status
    need reconciling, and `dirty_event` is set when a key is added.
    """

    def __init__(self, ttl_seconds: float) -> None:
        self.entries: dict[PolicyKey, PolicyEntry] = {}
        self.revision = 0
        self.dirty_keys: set[PolicyKey] = set()
        self.dirty_event = asyncio.Event()
        self._ttl_seconds = ttl_seconds
        self._stale_at = 0.0
        self._subscribers: dict[PolicyKey, set[asyncio.Event]] = {}
        self.ceilings = ResourceCache(
            CeilingEntry.parse, lambda _: self._reapply_ceilings(list(self.entries)), ttl_seconds
        )
        self.namespaces = ResourceCache(get_labels, self._reapply_namespace_ceilings, ttl_seconds)
        self.presets = ResourceCache(parse_preset, self._recompile_preset_users, ttl_seconds)

    @property
    def is_fresh(self) -> bool:
        return time.monotonic() < self._stale_at and self.has_fresh_dependencies

    @property
    def has_fresh_dependencies(self) -> bool:
        return self.ceilings.is_fresh and self.namespaces.is_fresh and self.presets.is_fresh

    def get_valid_presets(self) -> SharedPresets:
        return {name: preset for name, preset in self.presets.values.items() if preset}

    def list_preset_users(self, name: str) -> list[PolicyEntry]:
        return [entry for entry in self.entries.values() if name in get_preset_names(entry.raw)]

    def _recompile_preset_users(self, name: str) -> None:
        for entry in self.list_preset_users(name):
            self.update_object(entry.raw, recompile=True)

    def select_ceilings(self, labels: Mapping[str, str] | None) -> tuple[CeilingEntry, ...]:
        """Return the ceilings that select `labels`. None, for a namespace that is not cached yet, selects all."""
        ceilings = self.ceilings.values
        return tuple(
            ceilings[name]
            for name in sorted(ceilings)
            if labels is None or ceilings[name].selector.matches_labels(labels)
        )

    def _reapply_namespace_ceilings(self, namespace: str) -> None:
        self._reapply_ceilings([key for key in self.entries if key[0] == namespace])

    def _reapply_ceilings(self, keys: list[PolicyKey]) -> None:
        # A ceiling's status is due even if it selects no policy.
        self.dirty_event.set()
        for key in keys:
            entry = self.entries[key]
            if (result := entry.with_ceilings(self.select_ceilings(self.namespaces.values.get(key[0])))) is not entry:
                self.set_entry(key, result)
                self.dirty_keys.add(key)

    def matches_revisions(self, objects: Iterable[Json]) -> bool:
        revisions = {key: get_revision(entry.raw) for key, entry in self.entries.items()}
        return revisions == {get_policy_key(raw): get_revision(raw) for raw in objects}

    def replace_all(self, objects: list[Json], revision: int) -> None:
        for key in self.entries.keys() - map(get_policy_key, objects):
            self._remove_entry(key, revision)
        for raw in objects:
            self.update_object(raw)

    def mark_fresh(self, revision: int) -> None:
        """Record that the cache matched the API server at `revision`, and queue every policy for reconciliation."""
        self.revision = revision
        self._stale_at = time.monotonic() + self._ttl_seconds
        self.dirty_keys.update(self.entries)
        self.dirty_event.set()

    def update_object(self, raw: Json, *, recompile: bool = False) -> None:
        key = get_policy_key(raw)
        previous = self.entries.get(key)
        if previous and previous.raw.get("spec") == raw.get("spec") and not recompile:
            entry = replace(previous, raw=raw)
        else:
            entry = PolicyEntry.compile(raw, self.get_valid_presets()).with_ceilings(
                self.select_ceilings(self.namespaces.values.get(key[0]))
            )
            # Reuse the cached ConfigMaps, so that an edit reaches the feed without another API request.
            config_maps = (previous and previous.config_maps) or {}
            if entry.config_map_names <= config_maps.keys():
                entry = entry.with_config_maps({name: config_maps[name] for name in entry.config_map_names})
        self.revision = max(self.revision, get_revision(raw))
        self.set_entry(key, entry)
        self.dirty_keys.add(key)
        self.dirty_event.set()

    def set_entry(self, key: PolicyKey, entry: PolicyEntry) -> None:
        self.entries[key] = entry
        self._notify_subscribers(key)

    def delete_object(self, raw: Json) -> None:
        self._remove_entry(get_policy_key(raw), get_revision(raw))

    def _remove_entry(self, key: PolicyKey, revision: int) -> None:
        self.revision = max(self.revision, revision)
        self.entries.pop(key, None)
        self.dirty_event.set()
        self._notify_subscribers(key)

    @contextmanager
    def subscribe(self, key: PolicyKey) -> Iterator[asyncio.Event]:
        """Yield an event that is set whenever the envelope for `key` may have changed."""
        changed = asyncio.Event()
        subscribers = self._subscribers.setdefault(key, set())
        subscribers.add(changed)
        try:
            yield changed
        finally:
            subscribers.remove(changed)
            if not subscribers:
                del self._subscribers[key]

    def notify_all(self) -> None:
        for key in self._subscribers:
            self._notify_subscribers(key)

    def _notify_subscribers(self, key: PolicyKey) -> None:
        for changed in self._subscribers.get(key, ()):
            changed.set()
