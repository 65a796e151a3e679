import re
import sys

import click
import msgspec

from outgate.checks import Check
from outgate.escaping import escape_control_characters

_COLORS = {"ok": "green", "warning": "yellow", "failed": "red"}
_NAME_PATTERN = r"[a-z0-9][-.a-z0-9]*"


@click.command()
@click.argument("pod", required=False, metavar="[NAMESPACE/POD]")
@click.option("-n", "--namespace", help="The pod's namespace.")
@click.option("--kubeconfig", type=click.Path(exists=True, dir_okay=False), help="Default: as for kubectl.")
@click.option("--context", help="The kubeconfig's context.")
@click.option(
    "--review-namespace", default="outgate-system", envvar="OUTGATE_NAMESPACE", help="Where Outgate is installed."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--inside", type=click.Choice(["sidecar", "review"]), hidden=True)
def command(
    pod: str | None,
    namespace: str | None,
    kubeconfig: str | None,
    context: str | None,
    review_namespace: str,
    as_json: bool,
    inside: str | None,
) -> None:
    """Check an installation or one agent's pod, and print the fix for each failure.

    Exits 1 if a check fails. It notifies nobody, and never prints a secret.
    """
    if inside:
        import asyncio

        from outgate_cli.doctor.in_container import check_component

        click.echo(msgspec.json.encode(asyncio.run(check_component(inside))))
        return
    target = f"{namespace}/{pod or ''}" if namespace else pod
    if target is not None and not re.fullmatch(f"{_NAME_PATTERN}/{_NAME_PATTERN}", target):
        raise click.UsageError("name a pod as NAMESPACE/POD or -n NAMESPACE POD, or name none to check the install")
    if not re.fullmatch(_NAME_PATTERN, review_namespace):
        raise click.UsageError(f"--review-namespace {review_namespace!a} is not a valid namespace name")

    from outgate_cli.doctor.api import DoctorClient
    from outgate_cli.doctor.install import check_install
    from outgate_cli.doctor.pod import check_pod

    api, checks = DoctorClient(kubeconfig, context, review_namespace, None, ()), []
    for check in (
        check_pod(api, review_namespace, *target.split("/")) if target else check_install(api, review_namespace)
    ):
        checks.append(check)
        if not as_json:
            _print_check(check)
    if as_json:
        click.echo(msgspec.json.format(msgspec.json.encode(checks)))
    sys.exit(any(check.result == "failed" for check in checks))


def _print_check(check: Check) -> None:
    result = click.style(f"{check.result:8}", fg=_COLORS[check.result])
    name = click.style(escape_control_characters(check.name), bold=True)
    click.echo(f"{result} {name}: {escape_control_characters(check.detail)}")
    if check.fix:
        click.echo(f"{'':8} Fix: {escape_control_characters(check.fix)}")
