"""Alias ports for the kubelet's probes.

An agent often serves on the probed port. NodePort and load balancer traffic can have the node's source address, as
probes do, so opening that port to the node would let the agent respond to external clients. Each probe is therefore
rewritten to an alias port, which the capture rules redirect, and the original port stays closed.
"""

from collections.abc import Iterator

from outgate_operator.pods.pod_spec import (
    CAPTURE_CONTAINER,
    Json,
    get_agent_containers,
    get_init_container,
    get_list,
    get_object,
)

FIRST_ALIAS_PORT = 14900
_PROBE_OPTION = "--probe="


def iter_network_handlers(container: Json) -> Iterator[tuple[str, Json]]:
    """Yield the field path and handler of each probe or lifecycle hook that uses the network."""
    probe_paths = [(probe,) for probe in ("startupProbe", "readinessProbe", "livenessProbe")]
    for path in (*probe_paths, ("lifecycle", "postStart"), ("lifecycle", "preStop")):
        for kind in ("httpGet", "tcpSocket", "grpc"):
            if handler := get_object(container, *path, kind):
                yield ".".join((*path, kind)), handler


def assign_probe_aliases(spec: Json) -> list[str]:
    """Replace each probe's port with an alias, and return the capture container's `--probe` options."""
    existing_aliases = _parse_existing_aliases(spec)
    aliases: dict[int, int] = {}
    for container in get_agent_containers(spec):
        named_ports = {port.get("name"): port.get("containerPort") for port in get_list(container, "ports")}
        for _, handler in iter_network_handlers(container):
            port = handler.get("port")
            port = named_ports.get(port) if isinstance(port, str) else existing_aliases.get(str(port), port)
            if isinstance(port, int):
                handler["port"] = aliases.setdefault(port, FIRST_ALIAS_PORT + len(aliases))
    return [f"{_PROBE_OPTION}{alias}:{port}" for port, alias in aliases.items()]


def _parse_existing_aliases(spec: Json) -> dict[str, int]:
    options = [
        argument
        for argument in get_list(get_init_container(spec, CAPTURE_CONTAINER), "args")
        if argument.startswith(_PROBE_OPTION)
    ]
    pairs = [option.removeprefix(_PROBE_OPTION).partition(":") for option in options]
    return {alias: int(port) for alias, _, port in pairs if port.isdecimal()}
