"""The one constructor of TLS client contexts. The linter bans `ssl.create_default_context` everywhere else."""

import ssl
from os import PathLike


def create_client_context(
    *, ca_pem: str | None = None, ca_file: str | PathLike[str] | None = None, additional_pem: str = ""
) -> ssl.SSLContext:
    """Return a context that verifies the peer's chain and host name against the given CAs, or else the system's.

    `additional_pem` is trusted beside the system's CAs, and is ignored if others are given.

    Python's default adds `VERIFY_X509_STRICT`, which rejects a CA without key identifiers or key usage. Cluster and
    Vault CAs often lack them, as does the output of plain `openssl req -x509`, and Go's clients accept such a CA.
    """
    context = ssl.create_default_context(cadata=ca_pem or None, cafile=ca_file)  # noqa: TID251
    if additional_pem and not (ca_pem or ca_file):
        context.load_verify_locations(cadata=additional_pem)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context
