"""One sftp session. Each request that names a path is a child action, and an OPEN's action ends at its CLOSE."""

import stat
from contextlib import ExitStack, nullcontext
from typing import NamedTuple

import asyncssh
from asyncssh.packet import PacketDecodeError, String, UInt32

from outgate.escaping import escape_control_characters
from outgate.model.base import Effect
from outgate.protocols.ssh.action import AccessMode, PathAccess, SftpAction, create_path_access
from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.gate.action_context import ActionContext
from outgate_sidecar.ssh.channel import AgentChannel, run_until_first_completes
from outgate_sidecar.ssh.endpoints import SessionEndpoint, UpstreamEndpoint
from outgate_sidecar.ssh.relay import relay_exit_status
from outgate_sidecar.ssh.sftp import operations
from outgate_sidecar.ssh.sftp.operations import HANDLE_OPERATIONS, PATH_OPERATIONS, RENAME, SftpOperation
from outgate_sidecar.ssh.sftp.packets import (
    PacketReader,
    PacketType,
    SftpPacket,
    encode_packet,
    encode_path,
    encode_status,
    read_path,
)
from outgate_sidecar.ssh.sftp.upstream import SftpUpstream, normalize_path

MAX_OPEN_FILES = 128
"""Limit: Open files in one sftp session. Beyond it, the request is refused with `too-many`."""
_VERSION = 3


async def run_sftp(channel: AgentChannel, agent: SessionEndpoint) -> None:
    async def open_session(connection: asyncssh.SSHClientConnection, endpoint: UpstreamEndpoint) -> None:
        await connection.create_session(lambda: endpoint, subsystem="sftp", encoding=None)

    with await channel.admit(SftpAction(channel.destination, channel.user)) as context:
        async with channel.pool.open_channel(context, open_session) as upstream:
            try:
                await _SftpSession(channel, context, SftpUpstream(upstream)).run()
            except PacketDecodeError:
                raise channel.record_refusal(
                    "(sftp)", ActionRefusedError(Reason.MALFORMED, "An sftp packet is truncated.")
                ) from None
            await upstream.wait_closed()
            relay_exit_status(agent, upstream, context)


class _OpenFile(NamedTuple):
    context: ActionContext
    access_modes: list[AccessMode]


class _SftpSession:
    def __init__(self, channel: AgentChannel, context: ActionContext, upstream: SftpUpstream) -> None:
        self._channel = channel
        self._context = context
        self._upstream = upstream
        self._request_reader = PacketReader(channel.agent)
        self._open_files: dict[bytes, _OpenFile] = {}
        self._home_directory = "/"
        rule = context.decision.rule
        self._credential_name = rule.credential.name if rule and rule.credential else None

    async def run(self) -> None:
        await self._negotiate_version()
        await run_until_first_completes(self._upstream.read_replies(self._forward_reply), self._serve_requests())

    async def _negotiate_version(self) -> None:
        init_packet = await self._request_reader.read_packet()
        if init_packet is None or init_packet.type != PacketType.INIT or init_packet.id < _VERSION:
            raise ActionRefusedError(
                Reason.MALFORMED, f"The sftp client must first request version {_VERSION} or later."
            )
        self._upstream.endpoint.write(encode_packet(PacketType.INIT, _VERSION))
        reply = await self._upstream.reader.read_packet()
        if reply is None or (reply.type, reply.id) != (PacketType.VERSION, _VERSION):
            raise ActionRefusedError(Reason.UPSTREAM_FAILED, f"The server does not support version {_VERSION} of sftp.")
        extension_fields = []
        while reply.fields:
            name, version = reply.fields.get_string(), reply.fields.get_string()
            if name in operations.EXTENSIONS:
                extension_fields += [String(name), String(version)]
        await self._forward_reply(
            SftpPacket(encode_packet(PacketType.VERSION, _VERSION, *extension_fields)), self._context
        )

    async def _forward_reply(self, reply: SftpPacket, context: ActionContext) -> None:
        data = context.deliver(reply.raw)
        await context.share_state()
        await self._channel.agent.send(data)

    async def _serve_requests(self) -> None:
        self._home_directory = await self._upstream.query_name(PacketType.REALPATH, ".")
        while request := await self._request_reader.read_packet():
            try:
                await self._dispatch_request(request)
            except ActionRefusedError as refusal:
                message = f"{refusal.reason}: {refusal.detail}"
                self._channel.write_notice(message)
                await self._channel.agent.send(
                    encode_status(
                        request.id, asyncssh.FX_PERMISSION_DENIED, escape_control_characters(f"outgate: {message}")
                    )
                )
        self._upstream.endpoint.channel.write_eof()
        # Wait to be cancelled: `read_replies` ends the session after the pending replies.
        await self._channel.agent.changed.wait_until(lambda: False)

    async def _dispatch_request(self, request: SftpPacket) -> None:
        operation_key = request.fields.get_string() if request.type == PacketType.EXTENDED else request.type
        if operation_key in HANDLE_OPERATIONS:
            await self._process_handle_request(request, HANDLE_OPERATIONS[operation_key])
        elif operation_key in PATH_OPERATIONS:
            await self._process_path_request(request, PATH_OPERATIONS[operation_key])
        elif operation_key == operations.LIMITS_EXTENSION:
            await self._upstream.send(
                SftpPacket(encode_packet(PacketType.EXTENDED, request.id, String(operation_key))), self._context
            )
        elif operation_key == PacketType.REALPATH:
            # Resolve lexically, which reveals nothing about the server except the home directory.
            name = encode_path(normalize_path(self._home_directory, read_path(request.fields)))
            await self._forward_reply(
                SftpPacket(encode_packet(PacketType.NAME, request.id, UInt32(1), name, name, UInt32(0))), self._context
            )
        else:
            refusal = ActionRefusedError(
                Reason.NO_RULE, "No rule can permit links, copies or other extensions of sftp."
            )
            raise self._channel.record_refusal(f"(sftp request {operation_key!r:.64})", refusal)

    async def _process_handle_request(self, request: SftpPacket, operation: SftpOperation) -> None:
        handle = request.fields.get_string()
        file = self._open_files.get(handle)
        try:
            if file is None or operation.access_mode not in (AccessMode.LOOK_UP, *file.access_modes):
                raise ActionRefusedError(
                    Reason.NO_RULE, f"No file was opened in a way that permits this {operation.name}."
                )
            file.context.check_open()
            if operation.sets_permissions:
                operations.check_permissions(request.fields)
        except ActionRefusedError as refusal:
            raise self._channel.record_refusal(f"(sftp {operation.name})", refusal) from None
        if request.type == PacketType.CLOSE:
            await self._send_and_forward_reply(request.raw, file.context)
            self._open_files.pop(handle).context.close()
        else:
            await self._upstream.send(request, file.context)

    async def _process_path_request(self, request: SftpPacket, operation: SftpOperation) -> None:
        fields = request.fields
        leading_fields = fields.get_consumed_payload()[9:]
        requested_paths = [read_path(fields) for _ in range(2 if operation.name == RENAME else 1)]
        trailing_fields = fields.get_remaining_payload()
        access_modes = (
            operations.get_open_access_modes(fields.get_uint32())
            if request.type == PacketType.OPEN
            else [operation.access_mode]
        )
        try:
            if operation.sets_permissions:
                operations.check_permissions(fields)
            if len(self._open_files) >= MAX_OPEN_FILES and request.type in (PacketType.OPEN, PacketType.OPENDIR):
                raise ActionRefusedError(Reason.TOO_MANY, f"An sftp session may have {MAX_OPEN_FILES} files open.")
            action, resolved_paths = await self._resolve_action(operation, access_modes, requested_paths)
        except ActionRefusedError as refusal:
            raise self._channel.record_refusal(
                f"(sftp {operation.name}) {' '.join(requested_paths)}", refusal
            ) from None
        rewritten_request = encode_packet(
            request.type, request.id, leading_fields, *map(encode_path, resolved_paths), trailing_fields
        )

        if (
            access_modes == [AccessMode.LOOK_UP]
            and self._channel.preview_decision(action).reason is Reason.CREDENTIAL_NEEDS_APPROVAL
        ):
            # The session's approval covers the stat requests that every client sends around a transfer.
            await self._send_and_forward_reply(rewritten_request, self._context)
            return
        with ExitStack() as scope:
            context = scope.enter_context(await self._channel.admit(action, parent=self._context))
            async with self._channel.rename_lock if operation.name in (RENAME, "mkdir") else nullcontext():
                if operation.name == RENAME:
                    await self._check_regular_file(resolved_paths[0])
                reply = await self._send_and_forward_reply(rewritten_request, context)
            if reply.type == PacketType.HANDLE:
                # The action stays open until the client closes the file, or the session ends.
                self._open_files[reply.fields.get_string()] = _OpenFile(context, access_modes)
                scope.pop_all()

    async def _send_and_forward_reply(self, request: bytes, context: ActionContext) -> SftpPacket:
        [reply] = await self._upstream.send_exclusive(request)
        await self._forward_reply(reply, context)
        if reply.type == PacketType.STATUS and context is not self._context:
            context.status = reply.fields.get_uint32()
        return reply

    async def _resolve_action(
        self, operation: SftpOperation, access_modes: list[AccessMode], requested_paths: list[str]
    ) -> tuple[SftpAction, list[str]]:
        """Return the action, which covers both the normalized and the resolved paths, and the resolved paths."""
        normalized_paths = [normalize_path(self._home_directory, path) for path in requested_paths]
        accesses = [create_path_access(access_mode, path) for path in normalized_paths for access_mode in access_modes]
        decision = self._channel.preview_decision(self._build_action(operation, accesses))
        if decision.effect is Effect.DENY:
            raise decision.to_error()
        resolved_paths = [
            (await self._upstream.resolve_path(path, follow_symlinks=operation.follows_symlinks))[0]
            for path in normalized_paths
        ]
        accesses += [create_path_access(access_mode, path) for path in resolved_paths for access_mode in access_modes]
        if operation.name == RENAME:
            await self._check_regular_file(resolved_paths[0])
            # Renaming a file to a readable path requires read access to its source.
            read_target = self._build_action(operation, [create_path_access(AccessMode.READ, resolved_paths[1])])
            if self._channel.preview_decision(read_target).effect is not Effect.DENY:
                accesses.append(create_path_access(AccessMode.READ, resolved_paths[0]))
        return self._build_action(operation, accesses), resolved_paths

    async def _check_regular_file(self, path: str) -> None:
        _, mode = await self._upstream.resolve_path(path, follow_symlinks=False)
        if mode is not None and not stat.S_ISREG(mode):
            raise ActionRefusedError(
                Reason.NO_RULE,
                "Only a regular file may be renamed: the paths below a directory or link are not checked.",
            )

    def _build_action(self, operation: SftpOperation, accesses: list[PathAccess]) -> SftpAction:
        channel = self._channel
        return SftpAction(
            channel.destination, channel.user, operation.name, (*dict.fromkeys(accesses),), self._credential_name
        )
