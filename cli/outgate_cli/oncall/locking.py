"""The options and the API call that `lock` and `unlock` share."""

from collections.abc import Callable

import click

from outgate_cli.oncall import output
from outgate_cli.oncall.client import ReviewClient, add_client_options, is_local
from outgate_review.auth import LOCAL_NAMESPACE
from outgate_review.schemas import Lock


def add_scope_options(command: Callable[..., None]) -> Callable[..., None]:
    command = add_client_options(command)
    command = click.option("-m", "--comment", default="", help="The reason.")(command)
    command = click.option("--all", "everything", is_flag=True, help="Every agent.")(command)
    command = click.option("-n", "--namespace", help="The policy's namespace, or alone the whole namespace.")(command)
    return click.argument("policy", required=False)(command)


def change_lock(
    client: ReviewClient, verb: str, policy: str | None, namespace: str | None, everything: bool, **fields: str
) -> None:
    """Lock or unlock a scope. An omitted scope means all agents in local mode, and is an error in a cluster."""
    local = is_local()
    if policy and "/" in policy and not namespace:
        namespace, policy = policy.split("/", 1)
    if local and policy:
        namespace = namespace or LOCAL_NAMESPACE
    if everything and (policy or namespace):
        raise click.UsageError("--all takes no policy and no namespace")
    if "" in (policy, namespace) or not (everything or namespace or local):
        raise click.UsageError("give NAMESPACE/POLICY, or -n NAMESPACE for a whole namespace, or --all")
    locks = client.post(list[Lock], verb, namespace=namespace or "", policy=policy or "", **fields)
    client.print_result(locks, output.print_locks)
