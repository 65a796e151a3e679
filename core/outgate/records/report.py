"""The tables of `outgate report`, from one pass over the records. The field names are those of the JSON output.

These questions need labels that a metric cannot have, such as a host that the agent chose. An event is read as the
JSON object that it is stored as, so that a record of any sidecar's version is counted.
"""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import msgspec

from outgate.reasons import Reason
from outgate.records.entries import DAMAGED, SEALED, STARTED, Json, RecordEntry

MAX_HOSTS_PER_POLICY = 1000
"""Limit: Combinations of workload, host and reason in one policy's report. Beyond it, hosts count as `(other)`."""

_HOST = re.compile(r"(?:ssh |(?:[A-Z-]+ )?[a-z]+://)(?:[^@/\s]{1,128}@)?([^/\s]{1,260})")
_PENDING_REASONS = frozenset(reason for reason in Reason if reason.status in (202, 428))


class _Row(msgspec.Struct, rename="camel"):
    policy: str


class RefusalRow(_Row):
    workload: str
    host: str
    reason: str
    count: int


class EditRow(_Row):
    """A version, and the actions under it. `peak_time` starts the minute that had the most refusals."""

    time: float
    hash: str
    change: str
    allowed: int
    refused: int
    peak_refusals: int
    peak_time: float | None


class UnusedRow(_Row):
    kind: str
    name: str


class ApprovalRow(_Row):
    """The durations are of the approvals that a person answered."""

    rule: str
    asked: int
    approved: int
    denied: int
    median_seconds: float | None
    max_seconds: float | None


class AuditRow(_Row):
    """Actions that enforcement would refuse. A policy in audit mode that has none has one row with a `count` of 0."""

    host: str
    count: int
    example: str


@dataclass
class _Load:
    """One session's use of one version. `event` is the record `loaded`."""

    time: float
    event: Json
    allowed_count: int = 0
    refusals_by_minute: Counter[int] = field(default_factory=Counter)

    @property
    def version(self) -> tuple[Any, ...]:
        return tuple(self.event.get(name) for name in ("uid", "generation", "sha256", "locked"))


@dataclass
class PolicyActivity:
    """What the sessions of one policy did. `name` is `namespace/name`."""

    name: str
    loads: list[_Load] = field(default_factory=list)
    used_rules: set[str | None] = field(default_factory=set)
    used_credentials: set[str | None] = field(default_factory=set)
    refusals: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    audited: dict[str, AuditRow] = field(default_factory=dict)
    approval_counts: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    answer_seconds: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    def get_latest_load(self) -> Json:
        """Return the newest record `loaded` that is not of a lock, or an empty object."""
        loads = [load for load in self.loads if not load.event.get("locked")]
        return max(loads, key=lambda load: load.time).event if loads else {}

    def list_refusals(self) -> list[RefusalRow]:
        return [RefusalRow(self.name, *key, count) for key, count in self.refusals.items()]

    def list_audited(self) -> list[AuditRow]:
        is_auditing = self.get_latest_load().get("mode") == "audit"
        return list(self.audited.values()) or [AuditRow(self.name, "", 0, "")] * is_auditing

    def list_approvals(self) -> list[ApprovalRow]:
        rows = []
        for rule, counts in self.approval_counts.items():
            seconds = self.answer_seconds[rule]
            median, longest = (
                (round(statistics.median(seconds), 3), round(max(seconds), 3)) if seconds else (None, None)
            )
            rows.append(
                ApprovalRow(self.name, rule, counts["asked"], counts["approved"], counts["denied"], median, longest)
            )
        return rows

    def list_edits(self) -> list[EditRow]:
        """Each pod records a version when it starts and when it is edited, so consecutive equal ones are merged."""
        rows, previous = [], None
        for _, group in groupby(sorted(self.loads, key=lambda load: load.time), lambda load: load.version):
            loads, refusals = list(group), Counter[int]()
            for load in loads:
                refusals.update(load.refusals_by_minute)
            event, allowed_count = loads[0].event, sum(load.allowed_count for load in loads)
            minute, peak_count = next(iter(refusals.most_common(1)), (None, 0))
            change, peak_time = _describe_edit(previous, event), minute and minute * 60.0
            counts = allowed_count, refusals.total(), peak_count
            rows.append(EditRow(self.name, loads[0].time, event.get("sha256", ""), change, *counts, peak_time))
            previous = event
        return rows


def _describe_edit(before: Json | None, after: Json) -> str:
    generation = f"generation {after.get('generation')}"
    if after.get("locked"):
        return "locked, deleted or stopped by a ceiling"
    if before is None or before.get("locked"):
        return f"{generation}, {'in force again' if before else 'the first in these records'}"
    changes = [f"policy: {generation}"] * any(before.get(name) != after.get(name) for name in ("uid", "generation"))
    old, new = before.get("ceilings", {}), after.get("ceilings", {})
    for name in sorted(old.keys() | new.keys()):
        if old.get(name) != new.get(name):
            changes.append(f"ceiling {name}: {'added' if name not in old else 'edited' if name in new else 'removed'}")
    return "; ".join(changes) or "a preset, a ConfigMap or an upgrade of Outgate"


def _get_host(target: str) -> str:
    return match[1] if (match := _HOST.match(target)) else "(unknown)"


class ActivityCounter:
    """Counts the records from the Unix time `since` on. `first_time` is that of the earliest session."""

    def __init__(self, since: float) -> None:
        self.policies: dict[str, PolicyActivity] = {}
        self.unreadable_count = 0
        self.first_time: float | None = None
        self._since = since
        self._activity, self._load, self._workload = PolicyActivity(""), _Load(0, {}), ""
        self._session = ""
        self._held: dict[str, tuple[str, float]] = {}

    def add_entries(self, entries: Iterable[RecordEntry]) -> None:
        """`entries` are ordered by session, and each session's begin with `started`."""
        since = self._since
        for entry in entries:
            event = entry.event
            if (kind := event.get("event")) != "intent" or SEALED in event:
                self._add_other_entry(entry, str(kind))
            elif entry.time >= since:
                self._load.allowed_count += 1
                activity, rule = self._activity, event.get("rule")
                activity.used_rules.add(rule)
                activity.used_credentials.add(event.get("credential"))
                # Under `defaultEffect: approve`, an action with no rule has an approval.
                if rule is None and (self._load.event.get("mode") == "audit" or not event.get("approval")):
                    self._add_audited(str(event.get("target")))

    def _add_other_entry(self, entry: RecordEntry, kind: str) -> None:
        event, activity = entry.event, self._activity
        if entry.is_sealed or kind == DAMAGED:
            self.unreadable_count += event.get("records", 1)
        elif kind == STARTED:
            self._start_session(entry)
        elif kind == "loaded":
            self._load = _Load(entry.time, event)
            activity.loads.append(self._load)
        elif entry.time < self._since:
            return
        elif kind == "refused" and event.get("reason") not in _PENDING_REASONS:
            self._add_refusal(entry)
        elif kind == "held":
            rule = event.get("rule") or "(none)"
            activity.used_rules.add(rule)
            activity.approval_counts[rule]["asked"] += 1
            self._held[event.get("approval", "")] = rule, entry.time
        elif kind == "answered" and (held := self._held.pop(event.get("approval", ""), None)):
            activity.approval_counts[held[0]][event.get("status", "")] += 1
            if event.get("approvers"):
                activity.answer_seconds[held[0]].append(entry.time - held[1])

    def _start_session(self, entry: RecordEntry) -> None:
        namespace, _, pod = entry.event["pod"].partition("/")
        name = f"{namespace}/{entry.event.get('policy', '')}"
        self._activity = self.policies.setdefault(name, PolicyActivity(name))
        self._workload = entry.event.get("owner") or f"Pod/{pod}"
        self.first_time = min(entry.time, self.first_time or entry.time)
        if entry.session != self._session:
            self._session, self._load, self._held = entry.session, _Load(0, {}), {}

    def _add_refusal(self, entry: RecordEntry) -> None:
        event, activity = entry.event, self._activity
        count, reason = event.get("count", 1), str(event.get("reason"))
        key = self._workload, _get_host(str(event.get("target"))), reason
        if key not in activity.refusals and len(activity.refusals) >= MAX_HOSTS_PER_POLICY:
            key = self._workload, "(other)", reason
        activity.refusals[key] += count
        activity.used_rules.add(event.get("rule"))
        self._load.refusals_by_minute[int(event.get("since", entry.time) // 60)] += count

    def _add_audited(self, target: str) -> None:
        rows, host = self._activity.audited, _get_host(target)
        host = host if host in rows or len(rows) < MAX_HOSTS_PER_POLICY else "(other)"
        if host not in rows:
            rows[host] = AuditRow(self._activity.name, host, 0, target[:200])
        rows[host].count += 1
