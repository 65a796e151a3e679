"""Evaluation of a session's records under another policy.

Records omit bodies and headers, so some decisions cannot be determined, and neither can their effects on labels and
budgets. The replay therefore tracks two bounds. The simulation's state is the lower bound, with only the effects that
are certain. The `_possible_*` attributes add the maximum effect of every uncertain action. A decision is reported only
if it is the same at both bounds.

Reference: Commands / What `replay` can evaluate

A record has the target, the query, the body's declared length and type, a method override, a push's refs and options,
the name of each MCP tool, prompt and resource, and SSH's command, paths and forwarding target. It has no body,
arguments, other headers, token, response or resolved address.

Each session is replayed in order, with its recorded task and times. Labels and budgets follow the new rules. Replay
assumes that the agent asks for the same things and that people answer as before. A change is another effect or another
credential. Refusals that no rule caused, such as a lock, are only counted. Replay the pods of a Job together, since
they share budgets. An action cannot be evaluated if:

- a rule reads what was not recorded or was redacted, as `schema`, `graphql`, a guard or a `when` on the body do;
- it came with a task's token;
- the sidecar would now check more, such as signals on a rule that became `disclose`. If its effect changes too, it is
  listed as a change with `not checked`;
- `upstreamCA` lost a CA and the server was trusted, or gained one and it was not. This needs the recorded policy, which
  review has and an export lacks;
- the result depends on an earlier action that may no longer be sent;
- its records are sealed to another key, damaged or pruned.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from hashlib import sha256
from itertools import groupby
from operator import attrgetter

import msgspec
from msgspec.structs import replace

from outgate import events
from outgate.action import Action
from outgate.authoring.ca_changes import CaComparison
from outgate.authoring.event_cache import EventCache, encode_event
from outgate.authoring.reconstruction import (
    REQUEST_ERROR_REASONS,
    MissingData,
    RecordedAction,
    get_recorded_effect,
    is_inspection,
    reconstruct_action,
)
from outgate.authoring.simulation import Simulation, get_credential_name
from outgate.authoring.uncertainty import (
    UNKNOWN_HISTORY,
    find_guard_uncertainty,
    find_rule_uncertainty,
    get_scanned_sections,
)
from outgate.containment.evaluation import check_counters
from outgate.containment.labelling import strip_tool_suffix
from outgate.event_builders import ABRIDGED_DETAIL
from outgate.git.push import MAX_UPDATES
from outgate.model.base import Effect
from outgate.model.containment import Signals
from outgate.policy.decision import Decision
from outgate.policy.hosts import parse_address
from outgate.policy.policy import Policy
from outgate.policy.rules import UNTRUSTED, Rule
from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.matchers.body import MAX_PARTS
from outgate.protocols.ssh import tokenizer
from outgate.protocols.ssh.action import SshAction
from outgate.protocols.ssh.git_commands import get_git_service
from outgate.reasons import ActionRefusedError, Reason
from outgate.records.entries import DAMAGED, STARTED, RecordEntry
from outgate.records.inbound import get_inbound_port
from outgate.wire.policies import PolicyDocument

# The upper bound on what unrecorded headers were charged to a `bytesOut` budget.
MAX_HEAD_BYTES = 65536
MAX_PENDING_RESPONSES = 1024

_NO_SIGNALS = Signals(secrets=False, sensitive_values=False, remote_content=False)

ActionEvent = events.Intent | events.Refused
# Returns the recorded policy for a namespace and a hash, if it is available.
PolicyFinder = Callable[[str, str], PolicyDocument | None]


class DecisionSummary(msgspec.Struct, frozen=True, omit_defaults=True):
    effect: Effect
    rule: str | None = None
    reason: str | None = None
    credential: str | None = None


class ReplayResult(msgspec.Struct, frozen=True):
    """The recorded decision (`was`) and the new decision (`now`) on one action.

    If `now` is None, `why` is the reason for the uncertainty. Otherwise `why` names a check that could not be replayed,
    if any. If `was` and `why` are both None, no rule caused the refusal. `count` exceeds 1 for a summary of refusals.
    """

    session: str
    seq: int
    target: str
    was: DecisionSummary | None
    now: DecisionSummary | None = None
    why: str | None = None
    count: int = 1

    @property
    def changed(self) -> bool:
        was, now = self.was, self.now
        if was is None or now is None:
            return False
        # A `Refused` event has no credential to compare.
        return was.effect != now.effect or (was.reason is None and was.credential != now.credential)


def replay_entries(
    policy: Policy, entries: Iterable[RecordEntry], since: float = 0, find_policy: PolicyFinder | None = None
) -> Iterator[ReplayResult]:
    """Yield one result for each recorded action, and one for each range of unreadable records.

    Actions before the Unix time `since` yield none, but are replayed for the labels and usage that they leave.
    """
    first_session_by_job: dict[str, str] = {}
    cache = EventCache[ReplayResult]()

    @lru_cache(maxsize=256)
    def compare_cas(namespace: str, policy_hash: str) -> CaComparison | None:
        recorded = find_policy(namespace, policy_hash) if find_policy else None
        return CaComparison(recorded, policy) if recorded else None

    for _, session_entries in groupby(entries, attrgetter("session")):
        process_entry = _SessionReplay(policy, first_session_by_job, cache, compare_cas).process_entry
        for entry in session_entries:
            if (result := process_entry(entry)) and (entry.time >= since or entry.is_sealed):
                yield result


def _summarize_recorded_decision(event: ActionEvent) -> DecisionSummary | None:
    effect = get_recorded_effect(event)
    if effect and isinstance(event, events.Intent):
        return DecisionSummary(effect, event.rule, None, event.credential)
    return DecisionSummary(effect, event.rule, event.reason) if effect and isinstance(event, events.Refused) else None


def _was_server_trusted(entry: RecordEntry) -> bool:
    return not entry.outcome or entry.outcome.get("fault") != Reason.UPSTREAM_UNTRUSTED


def _takes_input(action: Action) -> bool:
    """Return whether `action` is an SSH command whose rule must permit stdin. Shells and git always have it."""
    command = action.command if isinstance(action, SshAction) and action.stdin else None
    return command is not None and not get_git_service(tokenizer.split_command(command))


def _get_max_part_count(rules: Iterable[Rule | None], entry: RecordEntry) -> int:
    """Return the upper bound on the action's budget charges. A typed matcher charges each part of a batch."""
    if not any(rule and rule.is_typed for rule in rules):
        return 1
    facts = entry.event.get("facts", {})
    part_count = sum(len(facts.get(name, ())) for name in ("mcp", "updates", "options", "uses"))
    return part_count or (MAX_UPDATES if facts.get("git") == "unkept" else MAX_PARTS if "body" in facts else 1)


class _SessionReplay:
    def __init__(
        self,
        policy: Policy,
        first_session_by_job: dict[str, str],
        cache: EventCache[ReplayResult],
        compare_cas: Callable[[str, str], CaComparison | None],
    ) -> None:
        """`first_session_by_job` is shared by all sessions, because the pods of a Job share their budgets."""
        self._policy = policy
        self._first_session_by_job = first_session_by_job
        self._compare_cas = compare_cas
        self._namespace = ""
        self._ca_comparison: CaComparison | None = None
        self._in_job = self._is_later_job_pod = False
        self._simulation = Simulation(policy, now=0)
        self._opened = self._is_admitted = self._has_unknown_records = False
        self._recorded_labels: frozenset[str] = frozenset()
        self._last_label_time = 0.0
        self._signalled_targets: set[str] = set()
        self._possible_labels: set[str] = set()
        self._possible_action_count = self._possible_bytes = 0
        self._possible_counts: Counter[str] = Counter()
        # Actions whose responses will add labels, by seq, each with its target and the end time of its response.
        self._pending_responses: dict[int, tuple[str, float, Action, Decision]] = {}

        self._cache, self._state_key = cache, b""
        # Whether the last action, repeated in the same state, would get the same result and change nothing.
        self._is_repeatable = False

    def process_entry(self, entry: RecordEntry) -> ReplayResult | None:
        # The key has no outcome, on which the effect of a change of CAs depends.
        key = self._state_key + encode_event(entry) if self._state_key and _was_server_trusted(entry) else b""
        if cached := self._cache.get(key):
            return ReplayResult(entry.session, entry.seq, cached.target, cached.was, cached.now, cached.why)
        labels, state_key, self._is_repeatable = self._simulation.state.labels, self._state_key, False
        result = self._replay_entry(entry)
        if self._simulation.state.labels != labels:
            self._last_label_time = entry.time
        self._state_key = self._compute_state_key()
        if key and result and self._is_repeatable and self._state_key == state_key and "since" not in entry.event:
            self._cache.add(key, result)
        return result

    def _compute_state_key(self) -> bytes:
        """Return a digest of all that a repeatable decision depends on, or none if it depends on time or history."""
        state, containment = self._simulation.state, self._policy.containment
        expires = state.task.expires_after or self._policy.spec.session.expires_after
        if expires or containment.tracks_writes or self._pending_responses or self._signalled_targets:
            return b""
        flags = self._opened, self._is_admitted, self._has_unknown_records, self._in_job
        labels = [sorted(names) for names in (state.labels, self._possible_labels, self._recorded_labels)]
        return sha256(msgspec.json.encode((flags, labels, state.task))).digest()

    def _replay_entry(self, entry: RecordEntry) -> ReplayResult | None:
        session, event = self._simulation, entry.decode_event()
        if entry.is_sealed or entry.kind == DAMAGED or (event is None and entry.kind in ("intent", "refused")):
            self._has_unknown_records = True
            count = entry.event.get("records", 1)
            return ReplayResult(entry.session, entry.seq, f"({count} records)", None, why="the records cannot be read")
        if entry.kind == STARTED:
            self._apply_start(entry)
        session.advance_clock(max(0.0, entry.time - session.now))
        self._apply_responses(seq for seq, (_, ended, _, _) in self._pending_responses.items() if ended <= entry.time)
        match event:
            case events.Opened() if not self._opened:
                self._opened = True
                self._simulation = Simulation(self._policy, event.task, event.time or entry.time)
            case events.Loaded(locked=False):
                self._ca_comparison = self._compare_cas(self._namespace, event.sha256)
            case events.Admitted():
                self._is_admitted = True
            case events.Held(trace=trace) if trace and trace.signals:
                self._signalled_targets.add(event.target)
            case events.Outcome() if event.intent in self._pending_responses and event.status is not None:
                self._apply_responses([event.intent])
            case events.Labelled():
                self._apply_labels(event, entry.session)
            case events.Intent() | events.Refused() if is_inspection(event):
                self._possible_action_count += 1
            case events.Refused(since=float(since)):
                return self._replay_summary(entry, event, since)
            case events.Intent() | events.Refused():
                return self._replay_action(entry, event)
        return None

    def _replay_summary(self, entry: RecordEntry, event: events.Refused, since: float) -> ReplayResult:
        """Replay a summary. It is written after its refusals, so only a state-independent decision is certain."""
        result = ReplayResult(
            entry.session, entry.seq, event.target, _summarize_recorded_decision(event), count=event.count
        )
        if result.was is None:
            return result
        if event.abridged or (recorded := reconstruct_action(event)) is None:
            self._has_unknown_records = True
            return replace(result, why=ABRIDGED_DETAIL)
        decision = self._simulation.evaluate_action(recorded.action)
        if decision.reason not in (Reason.NO_RULE, Reason.RULE_DENIES):
            self._possible_counts.update(
                {counter.name: counter.increment * event.count for counter in decision.counters}
            )
            self._possible_bytes += (recorded.action.get_size_bytes() + MAX_HEAD_BYTES) * event.count
            if since <= self._last_label_time or (
                decision.effect is Effect.DENY and result.was.reason != decision.reason
            ):
                self._add_possible_effects(entry, recorded.action, None)
                return replace(result, why="the session's state may have changed while these refusals were counted")
        return replace(self._replay_action(entry, event), count=event.count)

    def _apply_start(self, entry: RecordEntry) -> None:
        facts = entry.event
        self._has_unknown_records |= bool(facts.get("lost") or facts.get("pruned"))
        self._namespace = facts.get("pod", "").partition("/")[0]
        self._in_job = facts.get("owner", "").startswith("Job/")
        if self._in_job:
            job = f"{facts['pod'].partition('/')[0]}/{facts['owner']}"
            self._is_later_job_pod = self._first_session_by_job.setdefault(job, entry.session) != entry.session

    def _apply_labels(self, event: events.Labelled, session: str) -> None:
        """Apply labels from outside the session. The new rules determine those from its own responses."""
        self._recorded_labels = self._recorded_labels.union(event.labels)
        for label, origin in event.labels.items():
            target = origin.source.removeprefix("the response to ")
            if origin.session == session and not origin.via and target != origin.source:
                self._apply_responses(
                    seq
                    for seq, (pending_target, _, _, _) in self._pending_responses.items()
                    if pending_target == strip_tool_suffix(target)
                )
            elif event.task:
                self._possible_labels.add(label)
            elif not origin.via or self._policy.containment.has_stores:
                self._simulation.add_labels(label)

    def _apply_responses(self, numbers: Iterable[int]) -> None:
        for seq in list(numbers):
            self._simulation.apply_response(*self._pending_responses.pop(seq)[2:])

    def _replay_action(self, entry: RecordEntry, event: ActionEvent) -> ReplayResult:
        result = ReplayResult(entry.session, entry.seq, event.target, _summarize_recorded_decision(event))
        if result.was is None:
            return result
        if port := get_inbound_port(event):
            is_open = self._policy.spec.mode == "audit" or port in self._policy.spec.inbound.all_ports
            return replace(result, now=result.was if is_open else DecisionSummary(Effect.DENY, reason=Reason.NO_RULE))
        if (recorded := reconstruct_action(event)) is None:
            self._has_unknown_records |= isinstance(event, events.Intent)
            return replace(result, why="the record does not describe an action")
        # A held request can have waited for session approval only if no earlier action was sent.
        self._is_admitted |= isinstance(event, events.Intent)
        admitted = self._is_admitted or result.was.effect is not Effect.APPROVE
        self._simulation.state = replace(self._simulation.state, admitted=admitted)

        decision = self._simulation.evaluate_action(recorded.action)
        if uncertainty := self._find_uncertainty(recorded, decision):
            self._add_possible_effects(entry, recorded.action, None)
            return replace(result, why=uncertainty)
        rule = decision.rule
        credential = get_credential_name(decision)
        now = DecisionSummary(decision.effect, rule.name if rule else None, decision.reason, credential)
        result = replace(result, now=now, why=self._find_unverified_check(event, recorded.action, decision))
        approved = isinstance(event, events.Intent) and event.approval is not None
        adds_labels = decision.effect is not Effect.DENY and not decision.labels <= self._simulation.state.labels
        self._is_repeatable = not (decision.counters or adds_labels or decision.reason is Reason.BUDGET_SPENT)
        if decision.effect is Effect.DENY:
            return result
        if result.why or (decision.effect is Effect.APPROVE and not approved):
            if isinstance(event, events.Intent) or result.changed:
                self._add_possible_effects(entry, recorded.action, decision)
        else:
            self._commit_action(entry, event, recorded.action, decision)
        if not result.why and (ca_change := self._find_ca_change(entry, event, recorded.action, rule)):
            result = replace(result, why=ca_change)
        return result if result.changed or not result.why else replace(result, now=None)

    def _find_uncertainty(self, recorded: RecordedAction, decision: Decision) -> str | None:
        policy, session, action = self._policy, self._simulation, recorded.action
        possible_labels = self._possible_labels.union(
            *(decision_item.labels for *_, decision_item in self._pending_responses.values())
        )
        possible_labels = (
            possible_labels | policy.containment.labels if self._has_unknown_records else possible_labels
        ) - session.state.labels
        if uncertainty := find_rule_uncertainty(policy, session.state, recorded, labels_known=not possible_labels):
            return uncertainty
        if MissingData.TOKEN in recorded.missing_data and (
            policy.containment.uses_task_tokens or decision.effect is not Effect.DENY
        ):
            return MissingData.TOKEN
        if not self._opened and policy.get_table(action.destination).rules:
            return "the session's first record, which holds its task, cannot be read"
        if _takes_input(action) and session.evaluate_action(replace(action, stdin=False)).effect is not decision.effect:
            return "the record says that the command could be sent input, and not whether it was"
        if possible_labels and session.evaluate_action(action, possible_labels).effect is not decision.effect:
            return UNKNOWN_HISTORY
        for counter in decision.counters:
            times = counter.increment + self._possible_action_count + self._possible_counts[counter.name]
            extra_bytes = action.get_size_bytes() + MAX_HEAD_BYTES + self._possible_bytes if counter.counts_bytes else 0
            try:
                check_counters([replace(counter, increment=times)], session.state, extra_bytes, session.now)
            except ActionRefusedError:
                return f"it is close to {counter.description}, and not all that was spent is known"
        if decision.counters and (self._has_unknown_records or self._is_later_job_pod):
            return UNKNOWN_HISTORY
        return find_guard_uncertainty(policy, recorded, decision)

    def _find_unverified_check(self, event: ActionEvent, action: Action, decision: Decision) -> str | None:
        """Describe a check that the sidecar would now make, and did not make when the action was recorded."""
        policy, rule, destination = self._policy, decision.rule, action.destination
        if decision.effect is Effect.DENY:
            return None
        sent = isinstance(event, events.Intent)
        if isinstance(event, events.Refused) and event.reason in REQUEST_ERROR_REASONS:
            return f"it was refused as {event.reason}, perhaps for something that was not kept"
        if isinstance(event, events.Refused) and event.reason is Reason.BUDGET_SPENT and self._in_job:
            return "what the Job's other pods had spent was not kept"
        unchecked = rule and not (sent and event.rule == rule.name) and parse_address(destination.host) is None
        if rule and unchecked and all(host.wildcard for host in rule.hosts if host.matches(destination)):
            return "the name's address was not kept, and a wildcard reaches no private one"
        has_unrecorded_data = isinstance(action, HttpAction) or "parameters" in (event.facts or {})
        if decision.effect is Effect.ALLOW and has_unrecorded_data and policy.spec.signals != _NO_SIGNALS:
            permitted_labels = policy.containment.by_rule[rule].permitted_labels
            required_scans = get_scanned_sections(decision.class_, self._simulation.state.labels, permitted_labels)
            recorded_scans = (
                get_scanned_sections(event.class_, self._recorded_labels, permitted_labels)
                if isinstance(event, events.Intent)
                else set()
            )
            if required_scans - recorded_scans or (required_scans and event.target in self._signalled_targets):
                return "signals search the headers and body, which were not kept"
        return None

    def _find_ca_change(self, entry: RecordEntry, event: ActionEvent, action: Action, rule: Rule | None) -> str | None:
        uses_tls = action.destination.scheme == "https" or any(
            spec.tls and rule and spec.name == rule.name for spec in self._policy.spec.postgres
        )
        if not (self._ca_comparison and uses_tls and isinstance(event, events.Intent)):
            return None
        return self._ca_comparison.describe_change(
            event.rule, rule.name if rule else None, was_trusted=_was_server_trusted(entry)
        )

    def _commit_action(self, entry: RecordEntry, event: ActionEvent, action: Action, decision: Decision) -> None:
        session, outcome = self._simulation, entry.outcome or {}
        session.commit_action(action, decision)
        self._possible_bytes += self._get_max_unrecorded_bytes(entry, action)
        if self._policy.containment.by_rule[decision.rule].store:
            self._possible_labels |= self._policy.containment.labels
        unanswered = outcome.get("fault") not in (None, "agent-gone") and outcome.get("status") is None
        if decision.labels <= session.state.labels or (unanswered and not outcome.get("received")):
            return
        if isinstance(event, events.Refused):
            session.apply_response(action, decision)
        elif len(self._pending_responses) < MAX_PENDING_RESPONSES:
            self._pending_responses[entry.seq] = event.target, outcome.get("time", float("inf")), action, decision
        else:
            self._possible_labels |= decision.labels

    def _add_possible_effects(self, entry: RecordEntry, action: Action, decision: Decision | None) -> None:
        containment = self._policy.containment
        rules = [decision.rule] if decision else list(self._policy.get_table(action.destination).permitting_rules)
        for rule in rules:
            self._possible_labels |= (
                containment.labels if containment.by_rule[rule].store else rule.labels if rule else set()
            )
        if self._policy.spec.mode == "audit":
            self._possible_labels.add(UNTRUSTED)
        if decision:
            self._possible_counts.update({counter.name: counter.increment for counter in decision.counters})
        else:
            self._possible_action_count += _get_max_part_count(rules, entry)
        self._possible_bytes += action.get_size_bytes() + self._get_max_unrecorded_bytes(entry, action)

    def _get_max_unrecorded_bytes(self, entry: RecordEntry, action: Action) -> int:
        """Return the upper bound on the bytes that the original action sent beyond the size of `action`."""
        charged = [amount for name, _, amount in entry.event.get("charges", ()) if name.endswith("bytesOut")]
        head = max(0, charged[0] - action.get_size_bytes()) if charged else MAX_HEAD_BYTES
        return int(head + max(0, (entry.outcome or {}).get("sent", 0) - action.get_declared_bytes()))
