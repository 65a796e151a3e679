"""OpenSSH's own server, on loopback, and a sidecar in front of it."""

import atexit
import functools
import getpass
import logging
import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import asyncssh
import pytest

from outgate_sidecar.net.sockets import read_head
from tests.support.prerequisites import require_program, reserve_port
from tests.support.sidecar import ProxySidecar, start_sidecar

HOST = "box.test"
USER = getpass.getuser()
KEY = {"name": "key", "vault": {"mount": "kv", "path": "ssh"}}


def export_public_key(key: asyncssh.SSHKey) -> str:
    return key.export_public_key().decode().strip()


class Sshd:
    """Authenticates the current user with `client_key`, or with a certificate from a CA listed in `user_cas`."""

    def __init__(self, *settings: str) -> None:
        self.directory = directory = Path(tempfile.mkdtemp(prefix="outgate-test-"))
        atexit.register(shutil.rmtree, directory, ignore_errors=True)
        self.port = reserve_port()
        self.log, self.user_cas = directory / "log", directory / "user_cas"
        self.client_key, self.host_ca = (asyncssh.generate_private_key("ssh-ed25519") for _ in range(2))
        key_types = ("ssh-ed25519", "ecdsa-sha2-nistp256", "ssh-rsa")
        self.host_keys = {key_type: asyncssh.generate_private_key(key_type) for key_type in key_types}
        for name, key in {**self.host_keys, "client": self.client_key}.items():
            (directory / name).touch(0o600)
            key.write_private_key(directory / name)
        certificate = self.host_ca.generate_host_certificate(self.host_keys["ssh-ed25519"], "box", principals=[HOST])
        certificate.write_certificate(directory / "certificate")
        self.client_key.write_public_key(directory / "authorized")
        self.user_cas.touch()
        lines = [
            *settings,
            f"ListenAddress 127.0.0.1:{self.port}",
            *(f"HostKey {directory / key_type}" for key_type in key_types),
            f"HostCertificate {directory}/certificate",
            f"AuthorizedKeysFile {directory}/authorized",
            f"TrustedUserCAKeys {self.user_cas}",
            f"SetEnv HOME={directory}",
            "PidFile none",
            "StrictModes no",
            "PasswordAuthentication no",
            "KbdInteractiveAuthentication no",
            "PrintMotd no",
            "PrintLastLog no",
            "PermitUserRC no",
            "AcceptEnv *",
            "X11Forwarding yes",
            "LogLevel VERBOSE",
            "Subsystem sftp internal-sftp",
        ]
        (directory / "config").write_text("\n".join(lines) + "\n")
        if os.geteuid() == 0:
            Path("/run/sshd").mkdir(exist_ok=True)
        self._process = subprocess.Popen([require_program("sshd"), "-D", "-f", directory / "config", "-E", self.log])
        atexit.register(self.stop)
        self._wait_until_listening()

    def _wait_until_listening(self) -> None:
        deadline = time.monotonic() + 30
        while time.monotonic() < deadline and self._process.poll() is None:
            with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                return
            time.sleep(0.02)
        raise AssertionError(f"sshd did not start: {self.log.read_text()}")

    def stop(self) -> None:
        self._process.terminate()
        self._process.wait()

    def count_in_log(self, text: str) -> int:
        return self.log.read_text().count(text)

    def build_rule(self, name: str = "box", **fields: Any) -> dict:
        """A rule for this server, with the credential `KEY`. A field set to None is left out."""
        rule = {"name": name, "hosts": [f"{HOST}:{self.port}"], "users": [USER]}
        if fields.get("effect") != "deny":
            rule |= {
                "class": "write",
                "credential": "key",
                "hostKeys": [export_public_key(self.host_keys["ssh-ed25519"])],
            }
        rule |= {key.rstrip("_"): value for key, value in fields.items()}
        return {key: value for key, value in rule.items() if value is not None}

    @functools.cached_property
    def secrets(self) -> dict[str, str]:
        return {"key": self.client_key.export_private_key().decode()}


get_shared_sshd = functools.cache(Sshd)


class SshFixture:
    """A server and a sidecar, whose policy each test sets with `apply_rules`."""

    def __init__(self, proxy: ProxySidecar, sshd: Sshd) -> None:
        self.proxy, self.sshd, self.review, self.build_rule = proxy, sshd, proxy.review, sshd.build_rule
        self.login = f"{USER}@{HOST}"
        self.port_option = f"-oPort={sshd.port}"

    def apply_rules(self, *rules: dict, **spec: Any) -> None:
        self.proxy.apply_policy({"vault": {"role": "test"}, "credentials": [KEY], "ssh": list(rules), **spec})

    async def run_ssh(self, command: str | None, *options: str, **run_options: Any) -> tuple[int, bytes, bytes]:
        arguments = [] if command is None else [command]
        return await self.proxy.run_command("ssh", self.port_option, *options, self.login, *arguments, **run_options)

    async def open_tunnel(self, port: int | None = None) -> socket.socket:
        """Open a CONNECT tunnel through the sidecar, and return its socket."""
        client_socket = socket.create_connection(("127.0.0.1", self.proxy.port))
        client_socket.sendall(f"CONNECT {HOST}:{port or self.sshd.port} HTTP/1.1\r\n\r\n".encode())
        client_socket.setblocking(False)
        await read_head(client_socket)
        return client_socket

    async def connect(self, port: int | None = None) -> asyncssh.SSHClientConnection:
        """Connect with asyncssh, which can send requests that OpenSSH's client cannot."""
        client_socket = await self.open_tunnel(port)
        known_hosts = str(self.proxy.directory / "trust/ssh_known_hosts")
        return await asyncssh.connect(
            HOST, sock=client_socket, username=USER, known_hosts=known_hosts, client_keys=None, config=None
        )


@pytest.fixture(name="box")
async def box_fixture(
    tmp_path: Path, caplog: pytest.LogCaptureFixture, monkeypatch: pytest.MonkeyPatch
) -> AsyncIterator[SshFixture]:
    # ssh runs ProxyCommand in $SHELL with a socket as stdin, which can make bash read the user's ~/.bashrc.
    monkeypatch.setenv("SHELL", "/bin/sh")
    require_program("ssh")
    sshd = get_shared_sshd()
    async with start_sidecar(tmp_path, {}, secrets=sshd.secrets | {"token": "git-token-0123456789"}) as proxy:
        yield SshFixture(proxy, sshd)
    assert [record.getMessage() for record in caplog.get_records("call") if record.levelno >= logging.ERROR] == []
