import click

from outgate_cli.oncall import output
from outgate_cli.oncall.client import ReviewClient, add_client_options, is_local
from outgate_review.auth import LOCAL_NAMESPACE
from outgate_review.schemas import StoreDetail, StoreSummary


@click.group()
def command() -> None:
    """See and review what labelled sessions wrote to stores."""


@command.command("list")
@click.option("-n", "--namespace", help="Default: all that you may see.")
@add_client_options
def list_(client: ReviewClient, namespace: str | None) -> None:
    """List the stores, with the labels that each gives its readers."""
    client.print_result(client.get(list[StoreSummary], "stores", namespace=namespace), output.print_stores)


@command.command()
@click.argument("store")
@add_client_options
def show(client: ReviewClient, store: str) -> None:
    """Show the unreviewed writes to NAMESPACE/STORE."""
    client.print_result(client.get(StoreDetail, *_get_store_path(store)), output.print_store)


@command.command()
@click.argument("store")
@click.argument("writes", nargs=-1, type=click.IntRange(1))
@click.option("--through", type=click.IntRange(1), metavar="WRITE", help="This write and every earlier one.")
@click.option("-m", "--comment", default="", help="What you found.")
@add_client_options
def review(client: ReviewClient, store: str, writes: tuple[int, ...], through: int | None, comment: str) -> None:
    """Clear the WRITES that you have checked, so that later readers no longer take their labels."""
    if bool(writes) == bool(through):
        raise click.UsageError("give either the numbers of the writes or --through; `outgate stores show` has them")
    if through:
        # Always send `through`, so that review rejects a number that does not exist yet.
        unreviewed = client.get(StoreDetail, *_get_store_path(store)).writes
        writes = (through, *(write.number for write in unreviewed if write.number < through))
    client.print_result(
        client.post(StoreDetail, *_get_store_path(store), "reviews", writes=writes, comment=comment), output.print_store
    )


def _get_store_path(store: str) -> tuple[str, ...]:
    if "/" not in store and not is_local():
        raise click.UsageError("give the store as NAMESPACE/NAME, as `outgate stores list` shows it")
    return ("stores", *(store.split("/", 1) if "/" in store else (LOCAL_NAMESPACE, store)))
