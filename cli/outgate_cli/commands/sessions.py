import click

from outgate_cli.oncall import output
from outgate_cli.oncall.client import ReviewClient, add_client_options
from outgate_review.schemas import SessionInfo


@click.group()
def command() -> None:
    """See and stop agents' sessions."""


@command.command("list")
@click.option("-n", "--namespace", help="Default: all that you may see.")
@click.option("--limit", type=click.IntRange(1), default=1000, show_default=True)
@add_client_options
def list_(client: ReviewClient, namespace: str | None, limit: int) -> None:
    """List sessions, newest first."""
    client.print_result(
        client.get_pages(SessionInfo, "started", limit, "sessions", namespace=namespace), output.print_sessions
    )


@command.command()
@click.argument("id")
@add_client_options
def show(client: ReviewClient, id: str) -> None:
    """Show one session."""
    client.print_result(client.get(SessionInfo, "sessions", id), output.print_session)


@command.command()
@click.argument("id")
@click.option("-m", "--comment", default="", help="The reason.")
@add_client_options
def revoke(client: ReviewClient, id: str, comment: str) -> None:
    """Stop a session permanently, and every pod of its Job."""
    client.print_result(client.post(SessionInfo, "sessions", id, "revocation", comment=comment), output.print_session)
