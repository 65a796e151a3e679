from typing import Any

import click

from outgate_cli.oncall import locking
from outgate_cli.oncall.client import ReviewClient


@click.command()
@click.option("--by", default="", help="Whose lock to lift. Default: yours, or all on the scope if you have none.")
@locking.add_scope_options
def command(client: ReviewClient, **scope: Any) -> None:
    """Lift a lock that `outgate lock` set.

    Give the same scope as the lock has. Prints the locks that remain.
    """
    locking.change_lock(client, "unlock", **scope)
