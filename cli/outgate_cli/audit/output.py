"""Terminal and JSON output of record entries and verification reports."""

import json
from collections.abc import Iterable
from datetime import UTC, datetime
from itertools import chain

import click
import msgspec

from outgate.escaping import escape_control_characters
from outgate.records.entries import STARTED, RecordEntry
from outgate.records.formatting import format_entry
from outgate.records.verifier import VerificationReport

_COLORS = {"allowed": "green", "held": "yellow", "sealed": "yellow", "refused": "red", "damaged": "red"}


def print_entries(entries: Iterable[RecordEntry], *, show_details: bool, show_sessions: bool) -> None:
    """Print a timeline. Agent text never starts a line, so it cannot forge an entry."""
    for entry in entries:
        entry_row = format_entry(entry)
        session_column = escape_control_characters(entry.session) + " " if show_sessions else ""
        number = "" if entry.kind == STARTED else f"#{entry.seq}"
        word = click.style(f"{entry_row.word:10}", fg=_COLORS.get(entry_row.word))
        click.echo(f"{entry_row.moment}  {session_column}{number:6} {word} {entry_row.headline}".rstrip())
        if entry_row.facts:
            click.secho("    " + "  ".join(f"{name}={text}" for name, text in entry_row.facts), dim=True)
        for name, text in entry_row.details if show_details else ():
            click.secho(f"    {name}: {text}", dim=True)


def print_entries_json(entries: Iterable[RecordEntry]) -> None:
    """Stream a JSON array with one entry per line."""
    remaining, separator = iter(entries), ""
    first = next(remaining, None)
    click.echo("[", nl=False)
    for entry in chain([first], remaining) if first else ():
        fields = {"id": f"{entry.session}/{entry.seq}", **msgspec.to_builtins(entry)}
        click.echo(f"{separator}\n{json.dumps(fields)}", nl=False)
        separator = ","
    click.echo("\n]")


def print_report(report: VerificationReport) -> None:
    exported = f"{datetime.fromtimestamp(report.exported, UTC):%Y-%m-%d %H:%M:%S} UTC"
    chains = f"{report.chains:,} chain{'s' * (report.chains != 1)}"
    click.echo(f"Verified {report.records:,} records in {chains}, exported {exported}. None was changed.")
    if report.whole:
        click.echo(f"No session is missing. The newest opening has the hash {report.ledger}.")
    else:
        selection = escape_control_characters(report.selection)
        click.echo(f"This is {selection} alone. Only a whole export shows that no session is missing.")
    if report.pruned:
        click.echo(f"Retention has pruned {report.pruned:,} of them.")
    if report.unclosed:
        click.secho(f"Unclosed: {report.unclosed:,}. A sidecar is still running, or was killed.", fg="yellow")
        for note in report.notes:
            click.echo(f"  {escape_control_characters(note)}")
