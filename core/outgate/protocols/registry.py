"""The table of protocols. Code that handles every protocol iterates over it, and names none itself."""

from outgate.model.rule import RuleSpec
from outgate.model.spec import Spec
from outgate.protocols.base import AnyProtocol
from outgate.protocols.http.protocol import HttpProtocol
from outgate.protocols.postgres.protocol import PostgresProtocol
from outgate.protocols.ssh.protocol import SshProtocol
from outgate.protocols.tcp.protocol import TcpProtocol

PROTOCOLS: dict[str, AnyProtocol] = {
    "http": HttpProtocol(),
    "ssh": SshProtocol(),
    "postgres": PostgresProtocol(),
    "tcp": TcpProtocol(),
}
"""Each key is the field of `Spec` that holds the protocol's rules, and the `protocol` attribute of its actions."""

PROTOCOL_NAME_BY_SCHEME = {scheme: name for name, protocol in PROTOCOLS.items() for scheme in protocol.schemes}


def get_rule_specs(spec: Spec, protocol_name: str | None = None) -> list[RuleSpec]:
    """Return the rules of one protocol, or of all of them."""
    return [rule for name in ([protocol_name] if protocol_name else PROTOCOLS) for rule in getattr(spec, name)]
