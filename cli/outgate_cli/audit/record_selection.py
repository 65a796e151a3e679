"""Selection of the records that `replay`, `suggest` and `report` read."""

import re
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from itertools import chain

import click

from outgate.model.base import parse_duration
from outgate.records.entries import RecordEntry
from outgate_cli.audit.sources import RecordSource


def add_session_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the command-line parameters that `select_entries` takes."""
    for option in (
        click.argument("session", required=False),
        click.option("--recorded-under", "policy", metavar="NAME", help="Only the sessions of this policy."),
        click.option("-n", "--namespace", help="Only the sessions of this namespace."),
    ):
        command = option(command)
    return command


def parse_time(_: click.Context, __: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    if re.fullmatch(r"([0-9]{1,6}[smhd])+", text):
        return max(1, time.time() - parse_duration(text))
    try:
        timestamp = datetime.fromisoformat(text)
    except ValueError:
        raise click.BadParameter("write an age such as 2h, or a time such as 2027-01-31T09:00") from None
    return max(1, timestamp.replace(tzinfo=timestamp.tzinfo or UTC).timestamp())


def select_entries(
    source: RecordSource, session: str | None, namespace: str | None, policy: str | None, since: float | None = None
) -> Iterator[RecordEntry]:
    """Return the entries of matching sessions. Raise if there are none: an empty comparison would report no changes."""
    entries = source.stream_entries(session, namespace, policy, since or 0)
    if (first := next(entries, None)) is None:
        raise click.ClickException("no session matches; `outgate sessions list` lists the sessions")
    return chain([first], entries)
