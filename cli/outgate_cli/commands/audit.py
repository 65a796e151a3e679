import os
import sys
from pathlib import Path
from typing import Any, BinaryIO, get_args

import click
import msgspec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from outgate.escaping import escape_control_characters
from outgate.model.base import Class
from outgate.records import keys
from outgate.records.entries import DAMAGED, JournalName, RecordEntry
from outgate.records.search import MAX_RESULTS, DecisionFilter, SearchQuery
from outgate.records.verifier import VerificationError, Verifier
from outgate.wire.log_format import parse_batches
from outgate_cli.audit import files, output
from outgate_cli.audit.policy_command import print_policy
from outgate_cli.audit.record_selection import parse_time
from outgate_cli.audit.sources import RecordSource, add_source_options, fetch_export_pages
from outgate_cli.oncall.client import ReviewClient, add_client_options
from outgate_review.schemas import ImportResult

EXIT_UNCLOSED = 2

_journal_option = click.option("--journal", type=click.Choice(get_args(JournalName)), help="Default: both.")
_details_option = click.option("-v", "--details", is_flag=True, help="Also print digests, request facts and traces.")
_namespace_option = click.option("-n", "--namespace", help="Default: all.")


@click.group()
def command() -> None:
    """Export, import, verify and read the sealed records."""


command.add_command(print_policy)


@command.command()
@click.argument("session", required=False)
@_namespace_option
@add_client_options
def export(client: ReviewClient, session: str | None, namespace: str | None) -> None:
    """Print the sealed records as JSON Lines: of one session, one namespace, or everything."""
    for page in fetch_export_pages(client, session, namespace):
        click.echo(page, nl=False)


@command.command("import")
@click.argument("file", type=click.File("rb"), default="-")
@add_client_options
def import_(client: ReviewClient, file: BinaryIO) -> None:
    """Store the records that a stopping sidecar wrote to its log because review was down.

    FILE is that log, or standard input. Other lines are ignored, and importing twice changes nothing.
    """
    batches, errors = parse_batches(files.read_lines(file))
    if not batches and not errors:
        raise click.ClickException(f'{file.name} has no "outgate-records/1" lines; give the sidecar container\'s log')
    results: dict[str, ImportResult] = {}
    for batch in batches:
        try:
            body = msgspec.to_builtins(batch.records)
            result = client.post(ImportResult, "sessions", batch.session, "records", **body)
        except click.ClickException as error:
            errors.append(f"session {batch.session}, records after {batch.records.start.seq}: {error.message}")
        else:
            earlier_count = results[batch.session].imported if batch.session in results else 0
            results[batch.session] = ImportResult(imported=earlier_count + result.imported, stored=result.stored)
    client.print_result(results, _print_import_results)
    if errors:
        raise click.ClickException(
            "\n".join(["some batches were not imported:", *map(escape_control_characters, errors)])
        )


def _print_import_results(results: dict[str, ImportResult]) -> None:
    for session, result in results.items():
        click.echo(f"Session {session}: imported {result.imported} records; review has {result.stored}.")


class _VerifyCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Make usage errors exit with 1. Click's default, 2, is `EXIT_UNCLOSED`, which implies no tampering."""
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            raise click.ClickException(error.format_message()) from None


@command.command(cls=_VerifyCommand)
@click.argument("file", type=click.File("rb"))
@click.option(
    "--key",
    "key_files",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    multiple=True,
    required=True,
    metavar="PUBLIC.pem",
    help="Review's public key: DIR/audit.pub, or what `audit key` printed. Repeatable.",
)
@click.option("--includes", metavar="HASH", help="Fail unless an opening has this hash, noted at an earlier time.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def verify(file: BinaryIO, key_files: tuple[Path, ...], includes: str | None, as_json: bool) -> None:
    """Check an export, offline and with no secret key.

    Exits 0 if the export is intact, 1 on tampering or any error, and 2 if a chain has no closing record.
    """
    try:
        report = Verifier(files.read_lines(file), files.load_trusted_keys(key_files)).verify(includes)
    except VerificationError as error:
        if as_json:
            click.echo(msgspec.json.encode({"verified": False, **vars(error)}))
        raise click.ClickException(escape_control_characters(f"{file.name}: {error}")) from None
    if as_json:
        click.echo(msgspec.json.encode({"verified": True, **msgspec.to_builtins(report)}))
    else:
        output.print_report(report)
    sys.exit(EXIT_UNCLOSED if report.unclosed else 0)


@command.command()
@click.argument("session", required=False)
@_namespace_option
@_journal_option
@_details_option
@add_source_options
def show(
    source: RecordSource, session: str | None, namespace: str | None, journal: JournalName | None, details: bool
) -> None:
    """Show a session as a timeline, or with no SESSION each in turn. Times are UTC."""
    damaged = False

    def is_selected(entry: RecordEntry) -> bool:
        nonlocal damaged
        damaged |= entry.kind == DAMAGED
        return entry.is_in_journal(journal)

    entries = filter(is_selected, source.read_entries(session, namespace))
    if source.as_json:
        output.print_entries_json(entries)
    else:
        output.print_entries(entries, show_details=details, show_sessions=not session)
    if damaged:
        raise click.ClickException("some records are damaged; `outgate audit export` and `verify` name the first")


@command.command()
@click.argument("words", nargs=-1)
@click.option("--session")
@_namespace_option
@_journal_option
@click.option("--decision", type=click.Choice(get_args(DecisionFilter)))
@click.option("--rule")
@click.option("--credential")
@click.option("--class", "class", type=click.Choice([class_.value for class_ in Class]))
@click.option("--since", callback=parse_time, metavar="WHEN", help="An age such as 2h, or a time, UTC unless it says.")
@click.option("--until", callback=parse_time, metavar="WHEN")
@click.option("--limit", type=click.IntRange(1, MAX_RESULTS), default=100, show_default=True)
@_details_option
@add_source_options
def search(source: RecordSource, words: tuple[str, ...], details: bool, **filters: Any) -> None:
    """Find the records that hold all of WORDS, newest first."""
    try:
        fields = {name: value for name, value in filters.items() if value} | {"text": " ".join(words)}
        query = msgspec.json.decode(msgspec.json.encode(fields), type=SearchQuery)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise click.UsageError(str(error)) from None
    result = source.search(query)
    if source.as_json:
        output.print_entries_json(result.entries)
    else:
        output.print_entries(result.entries, show_details=details, show_sessions=True)
    if not result.entries:
        click.echo("No record matches. Records that only an auditor's key opens need --identity.", err=True)
    elif result.truncated:
        click.echo(f"Showing the newest {len(result.entries)}, which are large; --until shows more.", err=True)
    elif len(result.entries) == query.limit:
        click.echo(f"Showing the newest {query.limit}; --limit or --until shows more.", err=True)
    if result.behind:
        click.echo(
            "The newest records of some sessions are not searchable yet; try again, or give --session.", err=True
        )


@command.command()
@add_client_options
def key(client: ReviewClient) -> None:
    """Print review's public key, which `verify` needs. Keep a copy outside the cluster."""
    click.echo(client.get(bytes, "audit-key"), nl=False)


@command.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
def keygen(file: Path) -> None:
    """Make an auditor's key. The private half goes to FILE, and the public half, for `audit.auditors`, is printed."""
    identity = X25519PrivateKey.generate()
    try:
        descriptor = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        raise click.ClickException(f"{file} exists, and may be the only key to some records; name another") from None
    with os.fdopen(descriptor, "wb") as key_file:
        key_file.write(keys.encode_private_pem(identity))
    click.echo(keys.encode_public_pem(identity.public_key()), nl=False)
