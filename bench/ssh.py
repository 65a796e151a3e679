"""SSH through the sidecar, compared with direct OpenSSH in the same run: `python -m bench.ssh [--quick]`.

The sidecar is a real `outgate run`. Both routes use the client's default algorithms and the same server.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from bench.proxies.process_stats import get_memory_megabytes
from tests.support.prerequisites import OUTGATE, require_program
from tests.support.sshd import KEY, USER, Sshd, export_public_key

MIB = 2**20
LOGIN = f"{USER}@127.0.0.1"


class SshCommands(NamedTuple):
    ssh: list[str]
    scp: list[str]


def measure_seconds(command: list[str], source: Path | None = None) -> float:
    with (source or Path(os.devnull)).open("rb") as stdin:
        start = time.perf_counter()
        subprocess.run(command, env={}, stdin=stdin, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


def make_direct_commands(sshd: Sshd) -> SshCommands:
    known_hosts = sshd.directory / "known_hosts"
    known_hosts.write_text(f"* {export_public_key(sshd.host_keys['ssh-ed25519'])}\n")
    options = ["-F", os.devnull, "-i", str(sshd.directory / "client"), f"-oUserKnownHostsFile={known_hosts}"]
    options += ["-oUpdateHostKeys=no", f"-oPort={sshd.port}"]
    return SshCommands([require_program("ssh"), *options], [require_program("scp"), *options])


@contextmanager
def start_outgate_run(directory: Path, spec: dict, secrets: dict[str, str], script: str) -> Iterator[tuple[str, int]]:
    """Run `script` under `outgate run`. Yield its first line of output and the sidecar's PID."""
    spec = {"vault": {"role": "bench"}, **spec}
    policy = {"apiVersion": "outgate.dev/v1alpha1", "kind": "AgentPolicy", "metadata": {"name": "b"}, "spec": spec}
    (directory / "policy.yaml").write_text(json.dumps(policy))
    (directory / "secrets.yaml").write_text(json.dumps(secrets))
    command = [OUTGATE, "run", "-f", "policy.yaml", "--secrets", "secrets.yaml", "--", "sh", "-c", f"{script}; cat"]
    with subprocess.Popen(command, cwd=directory, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as run:
        assert run.stdout is not None
        yield run.stdout.readline().strip(), run.pid


@contextmanager
def start_outgate(sshd: Sshd, directory: Path) -> Iterator[tuple[SshCommands, int]]:
    """Yield the commands that use the sidecar, and the sidecar's PID."""
    rule = sshd.build_rule(hosts=[f"127.0.0.1:{sshd.port}"], commands=["true", "cat *", "wc -c"], stdin=True)
    rule["sftp"] = {"read": [f"{directory}/**"], "write": [f"{directory}/**"]}
    with start_outgate_run(directory, {"credentials": [KEY], "ssh": [rule]}, sshd.secrets, "command -v ssh") as (
        ssh,
        pid,
    ):
        port = f"-oPort={sshd.port}"
        yield SshCommands([ssh, port], [str(Path(ssh).with_name("scp")), port]), pid


def get_peak_mib(pid: int) -> float:
    return get_memory_megabytes(pid, "VmHWM") * 1e6 / 2**20


def measure_medians(commands: list[list[str]], rounds: int, source: Path | None = None) -> list[float]:
    """Return each command's median duration. The commands alternate, so that load spikes affect all equally."""
    times = [[measure_seconds(command, source) for command in commands] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="128 MiB and few rounds, to check that it runs")
    size, calls, rounds = (128, 5, 1) if parser.parse_args().quick else (1024, 30, 3)
    sshd = Sshd()
    with tempfile.TemporaryDirectory() as name, start_outgate(sshd, Path(name)) as (proxied_commands, pid):
        routes = [make_direct_commands(sshd), proxied_commands]
        data = Path(name) / "data"
        with data.open("wb") as file:
            file.writelines(os.urandom(MIB) for _ in range(size))
        first = measure_seconds([*proxied_commands.ssh, LOGIN, "true"])
        plain, proxied = measure_medians([[*route.ssh, LOGIN, "true"] for route in routes], calls)
        print("| Measure | Direct | Outgate | Ratio | Target |\n|---|---|---|---|---|")
        print(
            f"| A fresh ssh call | {plain * 1000:.0f} ms | {proxied * 1000:.0f} ms "
            f"| {proxied / plain:.2f} | under 1.25 |"
        )
        print(f"| The first call, which logs in | | {first * 1000:.0f} ms | {first / plain:.2f} | |")
        before = get_peak_mib(pid)
        for title, commands, source in (
            ("ssh download", [[*route.ssh, LOGIN, f"cat {data}"] for route in routes], None),
            ("ssh upload", [[*route.ssh, LOGIN, "wc -c"] for route in routes], data),
            ("scp download", [[*route.scp, f"{LOGIN}:{data}", f"{data}.copy"] for route in routes], None),
            ("scp upload", [[*route.scp, str(data), f"{LOGIN}:{data}.copy"] for route in routes], None),
        ):
            plain, proxied = (size / duration for duration in measure_medians(commands, rounds, source))
            print(
                f"| {title} of {size} MiB | {plain:.0f} MiB/s | {proxied:.0f} MiB/s "
                f"| {proxied / plain:.2f} | over 0.5 |"
            )
        print(f"| Growth of peak memory over the transfers | | {get_peak_mib(pid) - before:.0f} MiB | | constant |")


if __name__ == "__main__":
    main()
