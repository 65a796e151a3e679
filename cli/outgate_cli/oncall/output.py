"""Terminal output of cards, sessions, stores and locks. Text is never truncated or interpreted as markup."""

import shutil
import sys
import textwrap
import time
from collections.abc import Sequence

import click

from outgate.escaping import escape_control_characters
from outgate.events import ApprovalStatus
from outgate_cli.tables import print_table
from outgate_review.approvals import formatting
from outgate_review.approvals.formatting import CardField
from outgate_review.schemas import ApprovalInfo, Lock, SessionInfo, StoreDetail, StoreSummary

_MAX_WIDTH = 110
_LABEL_WIDTH = 19
_COLORS = {
    ApprovalStatus.PENDING: "yellow",
    ApprovalStatus.APPROVED: "green",
    ApprovalStatus.DENIED: "red",
    ApprovalStatus.EXPIRED: "red",
}


def print_card(approval: ApprovalInfo) -> None:
    click.secho(f"{approval.id}  {escape_control_characters(formatting.format_title(approval))}", bold=True)
    click.echo(escape_control_characters(formatting.format_requester(approval)))
    click.secho(escape_control_characters(formatting.format_status(approval)), fg=_COLORS[approval.status])
    for warning in approval.warnings:
        click.secho(warning, fg="yellow")
    click.echo()
    click.secho(
        "\n".join(_wrap_text(escape_control_characters(approval.target), _LABEL_WIDTH)).replace(
            "\n", "\n" + " " * _LABEL_WIDTH
        ),
        bold=True,
    )
    for section in formatting.build_sections(approval):
        click.secho(f"\n{section.title}", bold=True, fg="red" if section.title == formatting.SUSPECT_TITLE else None)
        print_fields(section.facts)
    for item in approval.evidence:
        _print_quoted(item.title, item.text)
    _print_quoted("Details", formatting.format_details(approval, headers=False))
    _print_quoted("Headers", formatting.format_details(approval, headers=True))
    _print_quoted("Body", formatting.format_body(approval))
    if note := formatting.format_truncation_note(approval, True, None):
        click.secho(note, fg="yellow")


def print_vote_result(approval: ApprovalInfo) -> None:
    click.echo(f"{approval.id}: {escape_control_characters(formatting.format_status(approval))}")


def print_approvals(approvals: Sequence[ApprovalInfo]) -> None:
    def format_status(approval: ApprovalInfo) -> str:
        if approval.status is not ApprovalStatus.PENDING:
            return f"{approval.status}, {approval.fate.state}" if approval.fate else approval.status
        count = f", {len(approval.votes)}/{approval.terms.quorum}" if approval.terms.quorum > 1 else ""
        return f"{formatting.format_duration(approval.expires - time.time())} left{count}"

    rows = [
        (
            approval.id,
            format_status(approval),
            f"{approval.workload.namespace}/{approval.workload.policy}",
            approval.class_ or "-",
            formatting.format_title(approval),
        )
        for approval in approvals
    ]
    print_table(("ID", "STATUS", "POLICY", "CLASS", "ACTION"), rows, "No approvals.")


def print_session(session: SessionInfo) -> None:
    click.secho(f"{session.id}  {session.state}", bold=True)
    print_fields(formatting.build_session_fields(session))


def print_sessions(sessions: Sequence[SessionInfo]) -> None:
    def format_row(session: SessionInfo) -> tuple[str, ...]:
        policy = f"{session.workload.namespace}/{session.workload.policy}"
        return (
            session.id,
            session.state,
            policy,
            session.workload.pod,
            formatting.format_age(session.last_active),
            ", ".join(session.labels),
        )

    print_table(
        ("ID", "STATE", "POLICY", "POD", "ACTIVE", "LABELS"),
        [format_row(session) for session in sessions],
        "No sessions.",
    )


def print_stores(stores: Sequence[StoreSummary]) -> None:
    rows = [
        (
            store.id,
            str(store.unreviewed),
            formatting.format_age(store.last) if store.last else "-",
            ", ".join(store.labels),
        )
        for store in stores
    ]
    print_table(("STORE", "UNREVIEWED", "LAST", "LABELS"), rows, "No session with labels has written to a store.")


def print_store(store: StoreDetail) -> None:
    unreviewed = formatting.format_count(sum(write.count for write in store.writes), "unreviewed write")
    click.secho(f"{escape_control_characters(store.id)}  {unreviewed}", bold=True)
    for write in store.writes:
        click.secho(f"\nWrite {write.number}  {formatting.format_timestamp(write.time)}", bold=True)
        print_fields(
            [
                CardField("Target", write.target),
                CardField("Session", write.session),
                *formatting.build_write_fields(write),
                *([CardField("Text", write.text, quoted=True)] if write.text else []),
                *([CardField("Note", note)] if (note := formatting.format_write_note(write)) else []),
            ]
        )


def print_locks(locks: Sequence[Lock]) -> None:
    rows = [
        (str(lock.scope), str(lock.sessions), lock.order.by, formatting.format_age(lock.order.time), lock.order.comment)
        for lock in locks
    ]
    print_table(("LOCKED", "SESSIONS", "BY", "SINCE", "COMMENT"), rows, "No locks are in force.")
    for lock in locks:
        if lines := formatting.format_lock_gaps(lock):
            click.secho(f"\nThe lock on {lock.scope} has not reached:", fg="red")
            click.echo("\n".join(f"  {escape_control_characters(line)}" for line in lines))


def print_fields(fields: Sequence[CardField]) -> None:
    for field in fields:
        label = f"  {field.label}  ".ljust(_LABEL_WIDTH)
        lines = (
            _quote_lines(field.text, _LABEL_WIDTH)
            if field.quoted
            else _wrap_text(escape_control_characters(field.text, keep="\n"), _LABEL_WIDTH)
        )
        if len(label) > _LABEL_WIDTH:
            label, lines = label.rstrip(), ["", *lines]
        click.echo(click.style(label, dim=True) + ("\n" + " " * _LABEL_WIDTH).join(lines))


def _print_quoted(label: str, text: str) -> None:
    if text:
        click.secho(f"\n{label}", bold=True)
        click.echo("\n".join(f"  {line}" for line in _quote_lines(text.removesuffix("\n"), 2)))


def _quote_lines(text: str, indent: int) -> list[str]:
    """Prefix lines with `|` and wrapped continuations with `:`, so that agent text cannot forge a card line."""
    return [
        f"{':' if index else '|'} {fragment}"
        for line in escape_control_characters(text, keep="\n\t").split("\n")
        for index, fragment in enumerate(_wrap_text(line, indent + 2, keep_whitespace=True))
    ]


def _wrap_text(text: str, indent: int, *, keep_whitespace: bool = False) -> list[str]:
    """Wrap `text`. Long words are split on a terminal to preserve the indent, and left intact in a pipe for grep."""
    wrapper = textwrap.TextWrapper(
        max(min(shutil.get_terminal_size((_MAX_WIDTH, 0)).columns, _MAX_WIDTH) - indent, 20),
        drop_whitespace=not keep_whitespace,
        break_long_words=sys.stdout.isatty(),
        break_on_hyphens=False,
    )
    return [fragment for line in text.split("\n") for fragment in wrapper.wrap(line) or [""]]
