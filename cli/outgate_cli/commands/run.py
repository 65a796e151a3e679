import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from outgate_cli.policy_files import load_policy, name_option, policy_option, resolve_upstream_cas

if TYPE_CHECKING:
    from outgate.model.spec import Spec
    from outgate_cli.local_deployment import LocalConfig
    from outgate_sidecar.credentials.backend import SecretBackend

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command(context_settings={"allow_interspersed_args": False})
@policy_option
@name_option
@click.option("--secrets", type=_FILE, help="YAML, {credential name: value}, in place of Vault.")
@click.option("--task", "task_file", type=_FILE, help="The session's task, as YAML or JSON.")
@click.option("--state", type=click.Path(file_okay=False, path_type=Path), help="Keep approvals and records here.")
@click.option("--review-config", type=_FILE, help="Settings for the review service, such as its channels.")
@click.option("--upstream-proxy", metavar="URL", help="A company proxy to connect through.")
@click.option("--resolve", multiple=True, metavar="NAME=ADDRESS", help="Give a name a fixed address.")
@click.option(
    "--forward", multiple=True, metavar="PORT=HOST:PORT", help="Open a local port for a postgres or tcp rule."
)
@click.argument("arguments", nargs=-1, required=True, metavar="-- COMMAND...")
def command(
    policy_file: Path,
    policy_name: str | None,
    secrets: Path | None,
    task_file: Path | None,
    state: Path | None,
    review_config: Path | None,
    upstream_proxy: str | None,
    resolve: tuple[str, ...],
    forward: tuple[str, ...],
    arguments: tuple[str, ...],
) -> None:
    """Run a command under a policy, without a cluster.

    The command is told to use the sidecar as its proxy, but is not confined: only a pod's capture does that.
    Without --secrets, credentials come from VAULT_ADDR with VAULT_TOKEN, which the command does not get.
    """
    import logging

    from outgate.task import Task
    from outgate.wire.policies import encode_source
    from outgate_cli.local_deployment import LocalConfig
    from outgate_cli.task_files import load_task
    from outgate_sidecar import event_loop

    document = load_policy(policy_file, policy_name)
    spec = resolve_upstream_cas(policy_file, document).spec
    if not all(all(pair.partition("=")) for pair in resolve):
        raise click.BadParameter("write NAME=ADDRESS", param_hint="--resolve")
    if upstream_proxy and not _is_url(upstream_proxy, "http"):
        raise click.BadParameter("write http://HOST:PORT", param_hint="--upstream-proxy")
    forwards = [_parse_forward(text) for text in forward]
    vault_address = os.environ.get("VAULT_ADDR", "")
    config = LocalConfig(
        name=document.name,
        spec=spec,
        source=encode_source(
            document.yaml_document.value["spec"], {item.name: item.spec for item in document.ceilings}
        ),
        secret_backend=_create_secret_backend(spec, secrets),
        task=load_task(task_file) if task_file else Task(),
        state=state,
        review_config=review_config,
        vault_address=vault_address if _is_url(vault_address, "http", "https") else None,
        upstream_proxy=upstream_proxy,
        resolve=dict(pair.lower().split("=", 1) for pair in resolve),
    )
    logging.basicConfig(format="outgate: %(message)s")
    sys.exit(event_loop.run_event_loop(_run_command(config, arguments, forwards)))


def _parse_forward(text: str) -> tuple[int, str, int]:
    """Return the local port, and the host and port that it leads to."""
    from outgate.policy.hosts import parse_destination

    local_port, _, authority = text.partition("=")
    try:
        if not 0 < int(local_port) < 65536:
            raise ValueError(local_port)
        destination = parse_destination("tcp", authority)
    except ValueError:
        message = f'"{text}" is not PORT=HOST:PORT, as in 15432=db.example.com:5432'
        raise click.BadParameter(message, param_hint="--forward") from None
    return int(local_port), destination.host, destination.port


def _is_url(text: str, *schemes: str) -> bool:
    from urllib.parse import urlsplit

    try:
        parts = urlsplit(text)
        return parts.scheme in schemes and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _create_secret_backend(spec: Spec, secrets: Path | None) -> SecretBackend:
    from outgate.secret import Secret
    from outgate_sidecar.credentials import backend_factories
    from outgate_sidecar.credentials.file_backend import MAX_SECRETS_FILE_BYTES

    if secrets:
        try:
            with secrets.open("rb") as file:
                return backend_factories.create_file_backend(file.read(MAX_SECRETS_FILE_BYTES + 1))
        except ValueError as error:
            raise click.ClickException(f"{secrets}: {error}") from None
    address, token = os.environ.get("VAULT_ADDR"), os.environ.get("VAULT_TOKEN")
    if address and token:
        if not _is_url(address, "http", "https"):
            raise click.ClickException("VAULT_ADDR is not a URL; write https://HOST:PORT")
        return backend_factories.create_vault_backend_with_token(
            address, Secret(token.encode()), os.environ.get("VAULT_CACERT")
        )
    if spec.credentials:
        _print_notice("the policy has credentials, which need --secrets FILE, or VAULT_ADDR and VAULT_TOKEN")
    return backend_factories.create_empty_backend()


async def _run_command(config: LocalConfig, arguments: tuple[str, ...], forwards: list[tuple[int, str, int]]) -> int:
    import shlex

    from outgate import events
    from outgate_cli.child_process import ChildProcess
    from outgate_cli.local_deployment import start_deployment

    child = ChildProcess()
    async with start_deployment(config) as deployment:
        for local_port, host, port in forwards:
            try:
                deployment.sidecar.listener.forward_port(local_port, host, port)
                deployment.sidecar.dialer.forbid_url(f"http://127.0.0.1:{local_port}")
            except OSError as error:
                raise click.ClickException(f"cannot listen on port {local_port}: {error.strerror}") from None
        state = shlex.quote(str(deployment.state))

        def print_event(event: events.Event) -> None:
            if isinstance(event, events.Refused) and event.reason.status not in (202, 428):
                summary = f"{event.count} more such as " if event.since else ""
                _print_notice(f"refused {summary}{event.target} ({event.reason}): {event.detail}")
            elif isinstance(event, events.Held):
                _print_notice(
                    f"held {event.target}; to answer: outgate approvals approve --state {state} {event.approval}"
                )

        deployment.sidecar.session.listeners.append(print_event)
        _print_notice(f'rehearsing policy "{config.name}". The command is not confined: it can ignore the proxy.')
        try:
            return await child.run(arguments, deployment.environment)
        except OSError as error:
            _print_notice(f'cannot run "{arguments[0]}": {error.strerror}')
            return 127 if isinstance(error, FileNotFoundError) else 126


def _print_notice(text: str) -> None:
    from outgate.escaping import escape_control_characters

    click.echo(f"outgate: {escape_control_characters(text)}", err=True)
