"""The pool of authenticated connections to SSH servers, keyed by rule, grant, destination and user."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

import asyncssh

from outgate.action import Destination
from outgate.protocols.ssh.action import BaseSshAction
from outgate.protocols.ssh.rule import CompiledSshRule, SshLoginRule
from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.credentials.grant import GrantProvider
from outgate_sidecar.credentials.ssh_grant import SshGrant
from outgate_sidecar.event_loop import log_error
from outgate_sidecar.gate.action_context import ActionContext
from outgate_sidecar.net.dialer import Dialer
from outgate_sidecar.ssh.endpoints import UpstreamEndpoint

# Below OpenSSH's default MaxSessions of 10.
CHANNELS_PER_CONNECTION = 8
"""Limit: Channels on one connection to an SSH server. Beyond it, another connection is opened."""
MAX_IDLE_CONNECTIONS = 32
"""Limit: Idle connections to SSH servers. Beyond it, the oldest is closed."""
IDLE_TIMEOUT_SECONDS = 60.0
"""Limit: Idle time of a connection to an SSH server. Beyond it, the connection is closed."""
RESPONSE_TIMEOUT_SECONDS = 20.0
"""Limit: Logging in to an SSH server, and opening a channel on it.

Beyond it, the action fails with `upstream-failed`.
"""
MAX_ORPHANED_COMMANDS = 128
"""Limit: SSH commands that outlive a refusal of their input. Beyond it, the next one's channel is closed."""

ChannelOpener = Callable[[asyncssh.SSHClientConnection, UpstreamEndpoint], Awaitable[object]]


class _PoolKey(NamedTuple):
    """A new policy has new rule objects, and a renewed credential a new grant, so neither reuses a connection."""

    rule: SshLoginRule
    grant: SshGrant | None
    destination: Destination
    user: str
    jump: _PoolKey | None = None


class _PooledConnection:
    def __init__(self, key: _PoolKey, login_task: asyncio.Task[asyncssh.SSHClientConnection]) -> None:
        self.key = key
        self.login_task = login_task
        self.channel_count = 0
        self.reusable = True
        self.idle_timer: asyncio.TimerHandle | None = None


class SshConnectionPool:
    def __init__(self, dialer: Dialer, credentials: GrantProvider) -> None:
        self._credentials = credentials
        self._dialer = dialer
        self.connections: list[_PooledConnection] = []
        self._orphan_tasks: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def open_channel(self, context: ActionContext, opener: ChannelOpener) -> AsyncIterator[UpstreamEndpoint]:
        """Open a channel to the server of `context` by calling `opener`. Raise `ActionRefusedError` on failure."""
        key = await self._build_pool_key(context)
        pooled = next((candidate for candidate in self.connections if _has_capacity(candidate, key)), None)
        while True:
            reused = pooled is not None
            pooled = pooled or self._add_connection(key)
            pooled.channel_count += 1
            if pooled.idle_timer:
                pooled.idle_timer.cancel()
            endpoint = UpstreamEndpoint()
            try:
                connection = await asyncio.shield(pooled.login_task)
                try:
                    async with asyncio.timeout(RESPONSE_TIMEOUT_SECONDS):
                        await opener(connection, endpoint)
                except (asyncssh.Error, OSError) as error:
                    # Retrying is safe: no command is sent before the channel is open.
                    if reused and endpoint.channel is None:
                        continue
                    raise _create_channel_refusal(key, error) from None
                yield endpoint
                return
            finally:
                if endpoint.keep_open and len(self._orphan_tasks) < MAX_ORPHANED_COMMANDS:
                    self._orphan_tasks.add(task := asyncio.create_task(self._release_after_exit(pooled, endpoint)))
                    task.add_done_callback(self._orphan_tasks.remove)
                else:
                    self._release_channel(pooled, endpoint)
                pooled = None

    async def _release_after_exit(self, pooled: _PooledConnection, endpoint: UpstreamEndpoint) -> None:
        """Discard the command's output until the server closes the channel, or the connection is dropped."""
        try:
            while (await endpoint.read())[0]:
                pass
            await endpoint.wait_closed()
        except Exception as error:
            log_error("an orphaned SSH command failed", error)
        self._release_channel(pooled, endpoint)

    async def close(self) -> None:
        tasks = [*self._orphan_tasks, *(pooled.login_task for pooled in self.connections)]
        for task in self._orphan_tasks:
            task.cancel()
        for pooled in list(self.connections):
            self._close_connection(pooled)
        await asyncio.gather(*tasks, return_exceptions=True)

    def _add_connection(self, key: _PoolKey) -> _PooledConnection:
        self.connections.append(_PooledConnection(key, asyncio.create_task(self._log_in(key))))
        return self.connections[-1]

    def _release_channel(self, pooled: _PooledConnection, endpoint: UpstreamEndpoint) -> None:
        if not endpoint.closed:
            # The server keeps an abandoned command's session for as long as the connection lasts.
            pooled.reusable = False
            if endpoint.channel:
                endpoint.channel.abort()
        pooled.channel_count -= 1
        if not pooled.channel_count:
            timeout_seconds = IDLE_TIMEOUT_SECONDS if pooled.reusable else 0
            pooled.idle_timer = asyncio.get_running_loop().call_later(timeout_seconds, self._close_connection, pooled)
            idle = [candidate for candidate in self.connections if candidate.reusable and not candidate.channel_count]
            for oldest in idle[:-MAX_IDLE_CONNECTIONS]:
                self._close_connection(oldest)

    def _close_connection(self, pooled: _PooledConnection) -> None:
        if pooled in self.connections:
            self.connections.remove(pooled)
            task = pooled.login_task
            if not task.cancel() and not task.cancelled() and not task.exception():
                task.result().close()

    async def _build_pool_key(self, context: ActionContext) -> _PoolKey:
        rule, action, grant = context.decision.rule, context.action, context.grant
        if not isinstance(rule, CompiledSshRule):
            detail = f"Only a rule lets the sidecar log in to {action.destination}. In audit mode, use ssh itself."
            raise ActionRefusedError(Reason.UPSTREAM_UNTRUSTED, detail)
        assert isinstance(action, BaseSshAction)
        assert grant is None or isinstance(grant, SshGrant)
        jump_key = None
        if jump := rule.jump:
            jump_grant = None
            if jump.credential:
                jump_grant = self._credentials.get_cached(jump) or await self._credentials.fetch(jump)
                context.check_open()
            assert jump_grant is None or isinstance(jump_grant, SshGrant)
            jump_key = _PoolKey(jump, jump_grant, jump.destination, jump.user)
        return _PoolKey(rule, grant, action.destination, action.user, jump_key)

    async def _log_in(self, key: _PoolKey) -> asyncssh.SSHClientConnection:
        if key.jump is None:
            return await _authenticate(key, _Client(key), sock=await self._dialer.connect(key.rule, key.destination))
        jump_connection = await self._log_in(key.jump)
        try:
            return await _authenticate(key, _Client(key, jump_connection), tunnel=jump_connection)
        except BaseException:
            jump_connection.close()
            raise


class _Client(asyncssh.SSHClient):
    """Closes the jump host's connection with the target's, and answers a challenge that has no prompt.

    PAM sends such a challenge after a key, for an account that needs no second factor.
    """

    def __init__(self, key: _PoolKey, jump_connection: asyncssh.SSHClientConnection | None = None) -> None:
        self._jump_connection = jump_connection
        self._has_password = bool(key.grant and key.grant.password)
        self._was_challenged = False

    def connection_lost(self, exc: Exception | None) -> None:
        if self._jump_connection:
            self._jump_connection.close()

    def kbdint_auth_requested(self) -> Any:
        if self._has_password:
            # asyncssh then answers with the password.
            return NotImplemented
        submethods, self._was_challenged = None if self._was_challenged else "", True
        return submethods

    def kbdint_challenge_received(
        self, name: str, instructions: str, lang: str, prompts: Sequence[tuple[str, bool]]
    ) -> list[str] | None:
        return None if prompts else []


async def _authenticate(key: _PoolKey, client: _Client, **transport: Any) -> asyncssh.SSHClientConnection:
    """Log in over `transport`, which is the `sock` or the `tunnel` of `asyncssh.connect`."""
    rule, grant, destination, user, _ = key
    try:
        trusted_keys = [
            [asyncssh.import_public_key(text) for text in texts] for texts in (rule.host_keys, rule.host_cas)
        ]
    except ValueError:
        if upstream_socket := transport.get("sock"):
            upstream_socket.close()
        raise ActionRefusedError(Reason.UPSTREAM_UNTRUSTED, f'Rule "{rule.name}" has an invalid host key.') from None
    try:
        return await asyncssh.connect(
            destination.host,
            destination.port,
            **transport,
            client_factory=lambda: client,
            config=None,
            known_hosts=(*trusted_keys, []),
            username=user,
            client_keys=grant.client_keys if grant else None,
            password=grant.password if grant else None,
            agent_path=None,
            gss_host=None,
            x509_trusted_certs=None,
            encryption_algs="^aes128-gcm@openssh.com,aes256-gcm@openssh.com",
            compression_algs=None,
            login_timeout=RESPONSE_TIMEOUT_SECONDS,
            # This also bounds the jump host's connection to the target.
            connect_timeout=2 * RESPONSE_TIMEOUT_SECONDS,
            keepalive_interval=15,
        )
    except (asyncssh.Error, OSError) as error:
        raise _create_login_refusal(key, error) from None


def _has_capacity(pooled: _PooledConnection, key: _PoolKey) -> bool:
    return pooled.key == key and pooled.reusable and pooled.channel_count < CHANNELS_PER_CONNECTION


# These refusals omit the server's error text: it is untrusted, and the session has not been labelled for it.
def _create_login_refusal(key: _PoolKey, error: Exception) -> ActionRefusedError:
    rule, authority = key.rule, key.destination.authority
    no_common_host_key = isinstance(error, asyncssh.KeyExchangeFailed) and "host key" in error.reason
    if no_common_host_key or isinstance(error, asyncssh.HostKeyNotVerifiable):
        detail = f'The host key of {authority} is not one that rule "{rule.name}" trusts. Nothing was sent.'
        return ActionRefusedError(Reason.UPSTREAM_UNTRUSTED, detail)
    if isinstance(error, asyncssh.PermissionDenied):
        credential_description = f'the credential "{rule.credential.name}"' if rule.credential else "no credential"
        return ActionRefusedError(
            Reason.UPSTREAM_FAILED, f"{authority} refused the login of {key.user} with {credential_description}."
        )
    if key.jump and isinstance(error, asyncssh.ChannelOpenError):
        detail = f"The jump host {key.jump.destination.authority} cannot reach {authority}, or forbids forwarding."
        return ActionRefusedError(Reason.UPSTREAM_FAILED, detail)
    if isinstance(error, asyncssh.KeyExchangeFailed):
        return ActionRefusedError(Reason.UPSTREAM_FAILED, f"{authority} and the sidecar have no algorithms in common.")
    return ActionRefusedError(
        Reason.UPSTREAM_FAILED, f"{authority} closed the connection or timed out during the SSH handshake."
    )


def _create_channel_refusal(key: _PoolKey, error: Exception) -> ActionRefusedError:
    code = error.code if isinstance(error, asyncssh.ChannelOpenError) else None
    cause = {
        asyncssh.OPEN_ADMINISTRATIVELY_PROHIBITED: "does not permit this kind of channel",
        asyncssh.OPEN_REQUEST_PTY_FAILED: "refused a terminal",
        asyncssh.OPEN_REQUEST_SESSION_FAILED: "refused to start the session",
    }.get(code or 0, "could not open the channel")
    return ActionRefusedError(Reason.UPSTREAM_FAILED, f"{key.destination.authority} {cause}.")
