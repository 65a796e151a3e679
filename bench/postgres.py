"""CPU time for a query of `pgbench -S`, beside PgBouncer, and peak memory while a large result streams.

The sidecar runs under `outgate run`, with records on. Neither proxy uses TLS. Review's CPU time is not counted.
"""

import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from tests.support.prerequisites import require_program, reserve_port
from tests.support.shop_database import PASSWORD, build_spec, get_fresh_database

CLIENT_COUNT, QUERIES_PER_CLIENT = 8, 1000
MAX_CPU_RATIO = 3
MAX_MEMORY_GROWTH_MEGABYTES = 32
LARGE_RESULT = "COPY (SELECT repeat('x', 1000) FROM generate_series(1, 300000)) TO STDOUT"


def get_cpu_seconds(pid: int) -> float:
    return sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


def get_peak_megabytes(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def run_client(name: str, port: int, *arguments: str) -> None:
    url = f"postgresql://agent:{PASSWORD}@127.0.0.1:{port}/shop?sslmode=disable"
    subprocess.run([require_program(name), *arguments, url], check=True, stdout=subprocess.DEVNULL)


def measure_query_microseconds(pid: int, port: int) -> float:
    start = get_cpu_seconds(pid)
    run_client("pgbench", port, "-S", "-n", f"-c{CLIENT_COUNT}", f"-t{QUERIES_PER_CLIENT}")
    return (get_cpu_seconds(pid) - start) / (CLIENT_COUNT * QUERIES_PER_CLIENT) * 1e6


def main() -> None:
    database = get_fresh_database()
    directory, bouncer_port, sidecar_port = database.directory, reserve_port(), reserve_port()
    run_client("pgbench", database.port, "-i", "-q")
    rule = database.create_rule(tables=["public.*"], tls=False)
    del rule["upstreamCA"]
    policy = {"apiVersion": "outgate.dev/v1alpha1", "kind": "AgentPolicy", "metadata": {"name": "bench"}}
    (directory / "policy.yaml").write_text(json.dumps(policy | {"spec": build_spec(rule)}))
    (directory / "secrets.yaml").write_text(f"db: {PASSWORD}")
    (directory / "pgbouncer.ini").write_text(
        f"[databases]\nshop = host=127.0.0.1 port={database.port} user=agent password={PASSWORD}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {bouncer_port}\nunix_socket_dir =\n"
        "auth_type = any\nserver_tls_sslmode = disable\n"
    )
    options = [
        "--secrets=secrets.yaml",
        "--resolve=db.test=127.0.0.1",
        f"--forward={sidecar_port}={database.authority}",
    ]
    command = [sys.executable, "-m", "outgate_cli", "run", "--file=policy.yaml", *options, "--"]
    with ExitStack() as stack:
        bouncer_command = [require_program("pgbouncer"), "-q", "pgbouncer.ini"]
        bouncer = stack.enter_context(subprocess.Popen(bouncer_command, cwd=directory, user=directory.owner()))
        stack.callback(bouncer.terminate)
        pipe = subprocess.PIPE
        child = ["sh", "-c", "echo ready; cat"]
        sidecar = stack.enter_context(subprocess.Popen([*command, *child], cwd=directory, stdin=pipe, stdout=pipe))
        sidecar.stdout.readline()
        proxies = (bouncer.pid, bouncer_port), (sidecar.pid, sidecar_port)
        rounds = [[measure_query_microseconds(*proxy) for proxy in proxies] for _ in range(2)]
        bouncer_time, sidecar_time = map(min, zip(*rounds, strict=True))
        peak_before = get_peak_megabytes(sidecar.pid)
        run_client("psql", sidecar_port, "-Xc", LARGE_RESULT)
        growth = get_peak_megabytes(sidecar.pid) - peak_before
    ratio = sidecar_time / bouncer_time
    print(f"CPU for a query: PgBouncer {bouncer_time:.0f} µs, Outgate {sidecar_time:.0f} µs")
    print(f"ratio {ratio:.1f}, target {MAX_CPU_RATIO}; peak memory grew {growth:.0f} MB for a result of 300 MB")
    sys.exit(ratio > MAX_CPU_RATIO or growth > MAX_MEMORY_GROWTH_MEGABYTES)


if __name__ == "__main__":
    main()
