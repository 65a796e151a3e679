import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import msgspec

from outgate.escaping import escape_control_characters
from outgate.model.base import Class
from outgate.task import Task
from outgate_cli.oncall.client import ReviewClient, add_client_options
from outgate_review.auth import LOCAL_NAMESPACE
from outgate_review.schemas import TaskInfo, TaskTokenResponse

_LIMIT_OPTIONS = [
    click.option(
        "-f", "--file", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="The task, as YAML."
    ),
    click.option(
        "--max-class", "maxClass", type=click.Choice([class_.value for class_ in Class]), help="The highest class."
    ),
    click.option("--rule", "rules", multiple=True, help="Permit only this rule. Repeatable."),
    click.option("--budget", multiple=True, metavar="NAME=COUNT", help="As in write=5 or bytesOut=1Mi. Repeatable."),
    click.option("--expires-after", "expiresAfter", metavar="DURATION", help="As in 15m. A new token lasts 1h."),
]


def _add_limit_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_LIMIT_OPTIONS):
        command = option(command)
    return command


@click.group()
def command() -> None:
    """Issue and narrow task tokens, and end or revoke one task."""


@command.command()
@click.argument("workload", required=False)
@click.option("--summary", help="What the agent is asked to do. Its words vouch for values.")
@click.option("--principal", help="Whom it acts for.")
@click.option("--param", "params", multiple=True, metavar="NAME=VALUE", help="Fills {task.NAME}. Repeatable.")
@_add_limit_options
@add_client_options
def issue(client: ReviewClient, workload: str | None, file: Path | None, **options: Any) -> None:
    """Print a token for the pods of WORKLOAD, which is NAMESPACE/SERVICEACCOUNT. With --state, leave it out."""
    task = _build_task(file, options)
    if state := click.get_current_context().params["state"]:
        from outgate_review import local

        local.create_state_directory(state)
        workload = workload or f"{LOCAL_NAMESPACE}/{local.get_user_name()}"
    if not workload or "/" not in workload:
        raise click.UsageError("give the agent's workload as NAMESPACE/SERVICEACCOUNT")
    client.print_result(
        client.post(TaskTokenResponse, "tasks", workload=workload, task=task), lambda issued: click.echo(issued.token)
    )


@command.command()
@click.option("--token", envvar="OUTGATE_TASK", help="Default: $OUTGATE_TASK, or else standard input.")
@_add_limit_options
def narrow(token: str | None, file: Path | None, **options: Any) -> None:
    """Print a token that permits less than the one given, for a sub-agent. It needs no login and no network."""
    from outgate.containment import task_tokens

    task, stdin = _build_task(file, options), sys.stdin.buffer
    if task == Task():
        raise click.UsageError("nothing is narrowed; give --max-class, --rule, --budget or --expires-after")
    if not token and stdin.isatty():
        raise click.UsageError("give the token in --token, in OUTGATE_TASK or on standard input")
    try:
        parent_token = token or stdin.read(2 * task_tokens.MAX_TOKEN_CHARACTERS).decode(errors="replace")
        click.echo(task_tokens.narrow_token(parent_token.strip(), None, task, time.time()))
    except ValueError as error:
        raise click.ClickException(escape_control_characters(str(error))) from None


@command.command()
@click.argument("id")
@click.option("-m", "--comment", default="", help="The reason, for review's history.")
@add_client_options
def end(client: ReviewClient, id: str, comment: str) -> None:
    """End the task ID on every pod, as its dispatcher."""
    client.print_result(client.post(TaskInfo, "tasks", id, "end", comment=comment), _print_stopped_task)


@command.command()
@click.argument("id")
@click.option("-m", "--comment", default="", help="The reason, for review's history.")
@add_client_options
def revoke(client: ReviewClient, id: str, comment: str) -> None:
    """Stop the task ID permanently, on every pod. Other tasks continue."""
    client.print_result(client.post(TaskInfo, "tasks", id, "revocation", comment=comment), _print_stopped_task)


def _print_stopped_task(task: TaskInfo) -> None:
    click.echo(escape_control_characters(f"Task {task.id} of {task.workload} is {task.status}."))
    if task.unreached:
        click.echo(f"{task.unreached} of its sidecars have not acknowledged. They stop using it within 4 seconds.")


def _build_task(file: Path | None, options: dict[str, Any]) -> Task:
    """Merge `options` into the task in `file`. `params` and `budget` are merged by key; other fields are replaced."""
    from outgate.policy.findings import PolicyError
    from outgate.policy.validation import convert_to_model
    from outgate_cli.task_files import load_task

    fields = msgspec.to_builtins(load_task(file) if file else Task())
    for name, value in options.items():
        if value and name in ("params", "budget"):
            fields[name] = fields.get(name, {}) | dict(map(_parse_pair, value))
        elif value not in (None, ()):
            fields[name] = value
    try:
        return convert_to_model(fields, Task)
    except PolicyError as error:
        raise click.ClickException(escape_control_characters(str(error))) from None


def _parse_pair(text: str) -> tuple[str, str | int]:
    """Parse NAME=VALUE. A decimal VALUE becomes an `int`, as it would in YAML."""
    name, separator, value = text.partition("=")
    if not (name and separator):
        raise click.UsageError(f'"{escape_control_characters(text)}" is not NAME=VALUE')
    return name, int(value) if re.fullmatch(r"0|[1-9][0-9]{0,14}", value) else value
