from typing import Any

import click

from outgate_cli.oncall import locking, output
from outgate_cli.oncall.client import ReviewClient
from outgate_review.schemas import Lock


@click.command()
@click.option("--list", "listing", is_flag=True, help="Only show the locks in force.")
@locking.add_scope_options
def command(client: ReviewClient, listing: bool, **scope: Any) -> None:
    """Stop the agents of a policy, a namespace or everything, until unlocked.

    POLICY is NAMESPACE/NAME, or a name with -n. Prints the locks in force.
    """
    if listing:
        client.print_result(client.get(list[Lock], "locks"), output.print_locks)
    else:
        locking.change_lock(client, "lock", **scope)
