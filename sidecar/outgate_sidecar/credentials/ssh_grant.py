"""The grant with which the SSH frontend authenticates to a server."""

from collections.abc import Sequence

import asyncssh

from outgate.secret import Secret
from outgate_sidecar.credentials.grant import Grant


class SshGrant(Grant):
    """`client_keys` and `password` are the arguments of `asyncssh.connect`. Exactly one is not None."""

    def __init__(self, client_keys: Sequence[asyncssh.SSHKeyPair] | None, password: Secret | None = None) -> None:
        self.client_keys = client_keys
        self._password = password

    @property
    def password(self) -> str | None:
        return self._password.reveal().decode() if self._password else None
