"""Generation of the narrowest rules that permit recorded actions.

`RecordedUsage` groups the actions by destination, and `suggest_rules` converts each group to rules with notes for the
reviewer. An action that no rule can match without permitting more is omitted, with the reason.

Reference: Commands / What `suggest` writes

| Recorded | Suggested |
|---|---|
| A package repository, a model's API, or reads of GitHub | Its preset, which permits more than was seen |
| `GET` and `HEAD` | One rule for each host |
| Another method, or a WebSocket | One rule for each host and method, marked `CHECK`. `DELETE` is `destructive` |
| git over HTTP | A `git` rule with those repositories. A push gets its exact refs, marked `CHECK` |
| MCP | An `mcp` rule with those names. Tools are marked `CHECK` |
| The Kubernetes API | A `kubernetes` rule |
| TCP | A `tcp` rule, marked `CHECK` |
| Plain SSH commands | A rule that is commented out, since it needs `hostKeys` and a credential |

Hosts are never generalized. After a path's first segment, a number, date, UUID, hash, ticket key or random token
becomes `*`, and so does a segment in which ten paths that were read differ. A comment lists each wildcard with an
example. Recorded text never becomes a wildcard or a task parameter. An action is omitted, and listed at the end, if its
path or name has `*`, is partly redacted or is ambiguous. So are SSH scripts, sftp, forwarding and git over SSH. An MCP
call that is chunked, or whose `Accept` lacks `text/event-stream`, may be recorded as a plain `POST`.
"""

import re
from collections.abc import Iterable

from outgate import events
from outgate.action import Destination
from outgate.authoring.event_cache import EventCache, encode_event
from outgate.authoring.reconstruction import is_inspection, reconstruct_action
from outgate.event_builders import ABRIDGED_DETAIL, MAX_TEXT_LENGTH
from outgate.loader.documents import load_spec
from outgate.policy.findings import PolicyError
from outgate.protocols.authoring import HostUsage, SuggestedRule
from outgate.protocols.registry import PROTOCOLS
from outgate.reasons import ActionRefusedError, Reason
from outgate.records.entries import DAMAGED, STARTED, RecordEntry
from outgate.records.inbound import get_inbound_port

MAX_DISTINCT_ACTIONS = 100_000
"""Limit: Distinct actions that `suggest` reads. Beyond it, the command stops with an error."""


class RecordedUsage:
    """Recorded actions by destination. `omitted` maps an action's summary to the reason for omitting it.

    `refused_count` and `unreadable_count` count skipped records. `permitted_count` counts the actions that an existing
    rule permitted. `held_hosts` has the actions that needed an approval, and `hosts` the others. `policy_hash`
    identifies the policy that was loaded last.
    """

    def __init__(self) -> None:
        self.hosts: dict[Destination, HostUsage] = {}
        self.held_hosts: dict[Destination, HostUsage] = {}
        self.omitted: dict[str, str] = {}
        self.inbound_ports: set[int] = set()
        self.start_entries: list[RecordEntry] = []
        self.policy_hash = ""
        self._policy_load_time = 0.0
        self.action_count = self.permitted_count = self.refused_count = self.unreadable_count = 0
        self._action_hashes: set[int] = set()

    def add_entries(self, entries: Iterable[RecordEntry], *, unmatched_only: bool, include_refusals: bool) -> None:
        """Add the actions of `entries`, and optionally the `no-rule` refusals. May raise `OverflowError`."""
        added_intents = EventCache[events.Intent]()
        for entry in entries:
            if added := added_intents.get(key := encode_event(entry)):
                self.action_count += 1
                self.permitted_count += added.rule is not None
            elif entry.kind == STARTED:
                self.start_entries.append(entry)
            elif entry.is_sealed or entry.kind == DAMAGED:
                self.unreadable_count += entry.event.get("records", 1)
            elif isinstance(event := entry.decode_event(), events.Intent):
                if (event.rule is None or not unmatched_only) and not is_inspection(event):
                    added_intents.add(key, event)
                    self.permitted_count += event.rule is not None
                    self._add_event(event)
            elif isinstance(event, events.Loaded) and not event.locked and entry.time >= self._policy_load_time:
                self.policy_hash, self._policy_load_time = event.sha256, entry.time
            elif isinstance(event, events.Refused) and event.reason is Reason.NO_RULE:
                self.refused_count += 0 if include_refusals else event.count
                if include_refusals:
                    self._add_event(event)

    def _add_event(self, event: events.Intent | events.Refused) -> None:
        self.action_count += event.count if isinstance(event, events.Refused) else 1
        if isinstance(event, events.Refused) and event.abridged:
            self.omitted[f"refusals such as {event.target}"] = ABRIDGED_DETAIL
            return
        if port := get_inbound_port(event):
            self.inbound_ports.add(port)
            return
        facts = {name: value for name, value in (event.facts or {}).items() if name != "body"}
        if "service=" not in facts.get("query", ""):
            facts.pop("query", None)
        credential = event.credential if isinstance(event, events.Intent) else None
        was_held = isinstance(event, events.Intent) and event.approval is not None
        hosts = self.held_hosts if was_held else self.hosts
        if (key := hash((event.target, str(facts), credential, was_held))) in self._action_hashes:
            return
        self._action_hashes.add(key)
        if len(self._action_hashes) > MAX_DISTINCT_ACTIONS:
            raise OverflowError(
                f"the records have over {MAX_DISTINCT_ACTIONS:,} different actions; choose fewer sessions"
            )
        try:
            if (recorded := reconstruct_action(event)) is None or len(event.target) >= MAX_TEXT_LENGTH:
                raise ValueError("the record does not describe it in full")
            action = recorded.action
            if action.destination not in hosts:
                hosts[action.destination] = PROTOCOLS[action.protocol].load_authoring().create_host_usage()
            host = hosts[action.destination]
            host.credentials.update([credential] if credential else ())
            host.add_action(recorded)
        except (ValueError, ActionRefusedError) as error:
            self.omitted[event.target] = str(error)


MAX_SUGGESTED_RULES = 1000
"""Limit: Rules that `suggest` writes. Beyond it, the command stops with an error."""

_REVIEW_NOTES = {
    "write": "CHECK: is this wanted? Make its class disclose if others will see it, or destructive if it is final.",
    "destructive": "CHECK: is this wanted? Once the session is untrusted, each use needs a person's approval.",
}


def suggest_rules(usage: RecordedUsage, used_names: Iterable[str] = ()) -> list[SuggestedRule]:
    """Return rules with names outside `used_names`, and add to `usage.omitted`. May raise `OverflowError`."""
    suggestions, names = [], set(used_names)
    # The first matching rule decides, so those that hold come first.
    usages = [
        (destination, hosts[destination], hosts is usage.held_hosts)
        for hosts in (usage.held_hosts, usage.hosts)
        for destination in sorted(hosts, key=lambda destination: (destination.host, destination))
    ]
    for destination, host, was_held in usages:
        for suggestion in host.suggest_rules(destination, usage.omitted):
            rule = suggestion.rule
            rule["name"] = _allocate_rule_name(destination.host, rule["name"], names)
            if was_held:
                rule["effect"] = "approve"
                suggestion.notes.append("These actions needed an approval when they were recorded.")
            if "class" in rule:
                suggestion.notes.insert(0, _REVIEW_NOTES[rule["class"]])
            if host.credentials:
                suggestion.notes.append(
                    f"Actions to this host had the credential {', '.join(sorted(host.credentials))}."
                )
            try:
                if suggestion.complete:
                    load_spec({suggestion.protocol: [rule]})
                suggestions.append(suggestion)
            except PolicyError as error:
                usage.omitted[f"the rule {rule['name']}"] = error.findings[0].message
            if len(suggestions) > MAX_SUGGESTED_RULES:
                raise OverflowError(f"the records need over {MAX_SUGGESTED_RULES:,} rules; choose fewer sessions")
    return suggestions


def _allocate_rule_name(host: str, purpose: str, used_names: set[str]) -> str:
    stem = f"{re.sub('[^a-z0-9]+', '-', host)[:26].strip('-')}-{purpose.lower()[:16].strip('-')}".strip("-")
    name, count = stem, 1
    while name in used_names:
        count += 1
        name = f"{stem}-{count}"
    used_names.add(name)
    return name
