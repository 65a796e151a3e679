import signal
import sys
from ipaddress import IPv4Network, IPv6Network, ip_network
from pathlib import Path

import click

_PORT = click.IntRange(1, 65535)


def _parse_probe(text: str) -> tuple[int, int]:
    alias, _, port = text.partition(":")
    return _PORT(alias), _PORT(port)


def _parse_networks(text: str) -> list[IPv4Network | IPv6Network]:
    return [ip_network(cidr, strict=False) for cidr in text.split(",") if cidr]


@click.command(hidden=True)
@click.option("--id", "sidecar_id", type=click.IntRange(1, 2**31 - 1), required=True, help="The sidecar's uid and gid.")
@click.option(
    "--resolver",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Where to keep the sidecar's own resolv.conf and hosts.",
)
@click.option(
    "--probe", "probes", type=_parse_probe, multiple=True, metavar="ALIAS:PORT", help="A port that is probed."
)
@click.option("--probe-sources", type=_parse_networks, default="", metavar="CIDR,...", help="Where probes come from.")
@click.option(
    "--inbound",
    type=click.IntRange(0, 65535),
    multiple=True,
    metavar="PORT",
    help="A port that the sidecar relays. 0 is any.",
)
@click.option("--wait", is_flag=True, help="Wait for the node agent to load the rules.")
def command(
    *,
    sidecar_id: int,
    resolver: Path | None,
    probes: tuple[tuple[int, int], ...],
    probe_sources: list[IPv4Network | IPv6Network],
    inbound: tuple[int, ...],
    wait: bool,
) -> None:
    """Send all traffic of this network namespace to the sidecar. Admission runs this in an init container."""
    from outgate_sidecar.capture.installer import CaptureError, load_rules, save_resolver_config, wait_for_rules

    if resolver:
        save_resolver_config(resolver)
    if wait:
        # PID 1 ignores signals for which it has no handler.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
        click.echo(
            "Waiting for the rules. If this lasts, see the pod's Events, and that outgate-node runs on this node."
        )
        wait_for_rules()
        return
    try:
        load_rules(sidecar_id, dict(probes), probe_sources, inbound)
    except CaptureError as error:
        raise click.ClickException(str(error)) from None
