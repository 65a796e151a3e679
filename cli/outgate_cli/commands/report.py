from functools import partial

import click

from outgate_cli.audit.record_selection import add_session_options, parse_time
from outgate_cli.audit.sources import RecordSource, add_source_options


@click.command()
@click.option(
    "--since", default="30d", show_default=True, callback=parse_time, metavar="WHEN", help="An age, or a time in UTC."
)
@click.option(
    "--limit", type=click.IntRange(1), default=20, show_default=True, help="Rows of each table. JSON has all."
)
@add_session_options
@add_source_options
def command(
    source: RecordSource, since: float, limit: int, session: str | None, namespace: str | None, policy: str | None
) -> None:
    """Summarize the records: refusals by host, edits, unused rules, approval times, and what audit mode would deny."""
    from outgate_cli.audit.report import build_report, print_report

    entries = source.stream_entries(session, namespace, policy, since)
    known_policies = [] if session else source.list_policy_names(namespace, policy)
    source.print_result(build_report(source, entries, since, known_policies), partial(print_report, row_limit=limit))
