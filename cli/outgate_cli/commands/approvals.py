import sys

import click

from outgate_cli.oncall import output
from outgate_cli.oncall.client import ReviewClient, add_client_options
from outgate_review.schemas import ApprovalInfo, VoteType, create_excerpt

_comment_option = click.option("-m", "--comment", default="", help="Kept with the answer, and shown to the agent.")


@click.group()
def command() -> None:
    """See and answer held actions."""


@command.command("list")
@click.option("--all", "everything", is_flag=True, help="Include those that were answered or expired.")
@click.option("-n", "--namespace", help="Default: all that you may see.")
@click.option("--session", help="Only this session's.")
@click.option("--limit", type=click.IntRange(1), default=1000, show_default=True)
@add_client_options
def list_(client: ReviewClient, everything: bool, namespace: str | None, session: str | None, limit: int) -> None:
    """List what is pending, newest first."""
    status = "all" if everything else "pending"
    approvals = client.get_pages(
        ApprovalInfo, "created", limit, "approvals", status=status, namespace=namespace, session=session
    )
    client.print_result(approvals, output.print_approvals)


@command.command()
@click.argument("id")
@click.option("--body", is_flag=True, help="Print the whole body: as visible text to a terminal, else as it is.")
@add_client_options
def show(client: ReviewClient, id: str, body: bool) -> None:
    """Show one card."""
    if body:
        body_bytes = client.get(bytes, "approvals", id, "body")
        click.echo(
            create_excerpt(body_bytes, len(body_bytes)).text if sys.stdout.isatty() else body_bytes,
            nl=sys.stdout.isatty(),
        )
    else:
        client.print_result(client.get(ApprovalInfo, "approvals", id), output.print_card)


@command.command()
@click.argument("id")
@_comment_option
@click.option("--uses", type=click.IntRange(0), help="Also cover this many like actions, if the card offers a grant.")
@add_client_options
def approve(client: ReviewClient, id: str, comment: str, uses: int | None) -> None:
    """Let one action be sent, once."""
    _submit_vote(client, id, VoteType.APPROVE, comment, uses)


@command.command()
@click.argument("id")
@_comment_option
@add_client_options
def withdraw(client: ReviewClient, id: str, comment: str) -> None:
    """End the grant of an approved card."""
    _submit_vote(client, id, VoteType.WITHDRAW, comment)


@command.command()
@click.argument("id")
@_comment_option
@click.option("--stop", is_flag=True, help="Also revoke its isolated task, or else its session and Job.")
@add_client_options
def deny(client: ReviewClient, id: str, comment: str, stop: bool) -> None:
    """Refuse an action."""
    _submit_vote(client, id, VoteType.STOP if stop else VoteType.DENY, comment)


def _submit_vote(client: ReviewClient, id: str, vote: VoteType, comment: str, uses: int | None = None) -> None:
    client.print_result(
        client.post(ApprovalInfo, "approvals", id, "decisions", decision=vote, comment=comment, uses=uses),
        output.print_vote_result,
    )
