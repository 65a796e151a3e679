"""Wrappers that send `ssh`, `scp` and `sftp` through the sidecar under `outgate run`."""

import shlex
import shutil
import sys
from pathlib import Path


def install_wrappers(bin_dir: Path, proxy_port: int, known_hosts: Path, *, is_auditing: bool = False) -> dict[str, str]:
    """Write the wrappers to `bin_dir`, and return the variables that make git and rsync use them."""
    ssh = shutil.which("ssh")
    if ssh is None:
        return {}
    connector = shlex.join([sys.executable, "-I", "-S", str(Path(__file__).with_name("ssh_connect.py"))])
    # ssh uses the first value of each option, so later arguments and config files cannot override these.
    options = {
        "ProxyCommand": f"{connector.replace('%', '%%')} {proxy_port} '%h' %p",
        "ProxyUseFdpass": "yes",
        "GlobalKnownHostsFile": f'"{known_hosts.absolute()}"',
        "UserKnownHostsFile": "/dev/null",
        "StrictHostKeyChecking": "yes",
        "UpdateHostKeys": "no",
    }
    if is_auditing:
        # A connection with no rule is relayed, so the client must verify the real server.
        del options["UserKnownHostsFile"]
    # Ignore the user's config file: its ControlPath could reuse a connection that bypasses the sidecar.
    arguments = ["-F", "/dev/null", *(f"-o{name}={value}" for name, value in options.items())]
    bin_dir.mkdir(parents=True, exist_ok=True)
    wrapper = str(bin_dir.absolute() / "ssh")
    _write_wrapper(Path(wrapper), [ssh, *arguments])
    for name in ("scp", "sftp"):
        if program := shutil.which(name):
            _write_wrapper(bin_dir / name, [program, "-S", wrapper])
    return {"GIT_SSH_COMMAND": shlex.quote(wrapper), "GIT_SSH_VARIANT": "ssh", "RSYNC_RSH": "ssh"}


def _write_wrapper(path: Path, command: list[str]) -> None:
    """Write atomically: a concurrent invocation of an empty wrapper would exit 0."""
    temporary_file = path.with_suffix(".new")
    temporary_file.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    temporary_file.chmod(0o755)
    temporary_file.replace(path)
