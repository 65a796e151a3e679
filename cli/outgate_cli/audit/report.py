"""Builds and prints the tables of `outgate report`."""

from collections.abc import Iterable, Iterator
from typing import Any

import click
import msgspec

from outgate.escaping import escape_control_characters
from outgate.model.ceiling import CEILING_PREFIX
from outgate.protocols.registry import PROTOCOLS
from outgate.records.entries import RecordEntry
from outgate.records.report import (
    ActivityCounter,
    ApprovalRow,
    AuditRow,
    EditRow,
    PolicyActivity,
    RefusalRow,
    UnusedRow,
)
from outgate.wire.policies import SHORT_HASH_LENGTH, PolicyDocument
from outgate_cli.audit.sources import RecordSource
from outgate_cli.tables import format_time, print_table

_TITLES = {
    "refusals": "Most refused",
    "edits": "Edits, newest first",
    "unused": "Unused rules and credentials",
    "approvals": "Approvals, slowest first",
    "audit": "Audit mode would deny",
}


class Report(msgspec.Struct):
    """`notes` say what the tables lack."""

    since: float
    refusals: list[RefusalRow] = []
    edits: list[EditRow] = []
    unused: list[UnusedRow] = []
    approvals: list[ApprovalRow] = []
    audit: list[AuditRow] = []
    notes: list[str] = []


def build_report(
    source: RecordSource, entries: Iterable[RecordEntry], since: float, known_policies: Iterable[str]
) -> Report:
    """`known_policies` are listed as unused if `entries` have none of their sessions."""
    counter, report = ActivityCounter(since), Report(since)
    counter.add_entries(entries)
    for name, activity in sorted(counter.policies.items()):
        report.refusals += activity.list_refusals()
        report.edits += activity.list_edits()
        report.approvals += activity.list_approvals()
        report.audit += activity.list_audited()
        if document := source.find_policy(name.partition("/")[0], activity.get_latest_load().get("sha256")):
            report.unused += _find_unused(activity, document)
        else:
            report.notes.append(f"Unused rules are not listed for {name}, whose text is not available from review.")
    report.unused += (UnusedRow(name, "policy", "") for name in sorted({*known_policies} - counter.policies.keys()))
    report.refusals.sort(key=lambda row: -row.count)
    report.edits.sort(key=lambda row: -row.time)
    report.approvals.sort(key=lambda row: -(row.median_seconds or 0))
    report.audit.sort(key=lambda row: -row.count)
    if counter.first_time and counter.first_time > since:
        report.notes.append(f"The earliest of these sessions started at {format_time(counter.first_time)}.")
    if counter.unreadable_count:
        report.notes.append(f"{counter.unreadable_count} records could not be read. --identity gives an auditor's key.")
    return report


def _find_unused(activity: PolicyActivity, document: PolicyDocument) -> Iterator[UnusedRow]:
    def list_rules(spec: dict[str, Any]) -> list[dict[str, Any]]:
        return [rule for protocol in PROTOCOLS for rule in spec.get(protocol, ())]

    written_names = {rule["name"] for rule in list_rules(document.source.spec or document.effective)}
    used_credentials = {name for names in activity.used_credentials if names for name in names.split(",")}
    is_used: dict[str, bool] = {}
    for rule in list_rules(document.effective):
        # A preset is one entry of the policy, so it is used if any of its rules is.
        name = rule["name"] if rule["name"] in written_names else rule.get("group", rule["name"])
        is_used[name] = is_used.get(name, False) or rule["name"] in activity.used_rules
        if rule["name"] in activity.used_rules:
            used_credentials.add(rule.get("jump", {}).get("credential"))
    for name in is_used:
        if not is_used[name] and not name.startswith(CEILING_PREFIX):
            yield UnusedRow(activity.name, "rule", name)
    for credential in document.effective.get("credentials", ()):
        if credential["name"] not in used_credentials:
            yield UnusedRow(activity.name, "credential", credential["name"])


def print_report(report: Report, row_limit: int) -> None:
    click.echo(f"Since {format_time(report.since)} UTC")
    for name, title in _TITLES.items():
        rows: list[msgspec.Struct] = getattr(report, name)
        click.echo(f"\n{title}{'' if rows else ': none'}")
        if rows:
            headings = [field.upper().replace("_", " ") for field in rows[0].__struct_fields__]
            print_table(headings, [_format_row(row) for row in rows[:row_limit]])
        if len(rows) > row_limit:
            click.echo(f"{len(rows) - row_limit} more; --limit shows them.")
    for note in report.notes:
        click.echo(f"\n{escape_control_characters(note)}")


def _format_row(row: msgspec.Struct) -> list[str]:
    def format_cell(name: str, value: Any) -> str:
        if value is None or value == "":
            return "-"
        if name.endswith("time"):
            return format_time(value)
        return value[:SHORT_HASH_LENGTH] if name == "hash" else str(value)

    return [format_cell(name, value) for name, value in msgspec.structs.asdict(row).items()]
