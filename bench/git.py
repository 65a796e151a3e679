"""Git through the sidecar, compared with direct git in the same run: `python -m bench.git [--quick]`.

The sidecar is a real `outgate run`, under rules with a `git` block. The servers are OpenSSH, and `git http-backend`
behind a small server that buffers each body in memory. The two routes alternate, and each result is a median.
"""

import argparse
import asyncio
import base64
import json
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bench import ssh
from bench.proxies.process_stats import get_cpu_seconds
from tests.support.git_server import ENVIRONMENT, TOKEN, GitServer, create_repository, run_git
from tests.support.pki import Pki
from tests.support.prerequisites import require_program
from tests.support.sshd import KEY, Sshd

Environment = dict[str, str]


def make_large_repository(path: Path, commits: int) -> Path:
    """Create a repository of `commits` tagged commits, each adding ten incompressible files of 10 KiB."""
    run_git(path.parent, "init", "--bare", "-b", "main", path)
    arguments = [require_program("git"), "-C", path, "fast-import", "--quiet"]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE) as importer:
        assert importer.stdin
        for number in range(commits):
            importer.stdin.write(b"commit refs/heads/main\ncommitter a <a@example.com> %d +0000\ndata 0\n" % number)
            for file in range(10):
                importer.stdin.write(b"M 644 inline %d/%d/%d\n" % (number % 32, number, file))
                importer.stdin.write(b"data 10240\n%b\n" % os.urandom(10240))
            importer.stdin.write(b"reset refs/tags/v%d\nfrom refs/heads/main\n" % number)
    run_git(path, "gc", "--quiet")
    return path


@contextmanager
def start_outgate(directory: Path, sshd: Sshd, server: GitServer, pki: Pki) -> Iterator[tuple[Environment, int]]:
    """Yield the environment variables of a command under `outgate run`, and the sidecar's PID."""
    block = {"repos": [f"{server.root}/*"], "fetch": True, "push": ["refs/heads/agent/**"]}
    token = {"name": "token", "vault": {"mount": "kv", "path": "git", "key": "token"}}
    http = {"name": "https", "hosts": [f"127.0.0.1:{server.port}"], "git": block, "class": "write"}
    spec = {
        "credentials": [KEY, token | {"inject": {"basic": {"username": "git"}}}],
        "http": [http | {"credential": "token", "upstreamCA": {"pem": pki.pem}}],
        "ssh": [sshd.build_rule(hosts=[f"127.0.0.1:{sshd.port}"], git=block)],
    }
    show = [sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))"]
    with ssh.start_outgate_run(directory, spec, sshd.secrets | {"token": TOKEN}, shlex.join(show)) as (line, pid):
        yield json.loads(line), pid


def make_direct_environment(sshd: Sshd, pki: Pki) -> Environment:
    return {
        "PATH": os.environ["PATH"],
        "GIT_SSH_COMMAND": shlex.join(ssh.make_direct_commands(sshd).ssh),
        "GIT_SSL_CAINFO": str(pki.file),
        "GIT_CONFIG_COUNT": "1",
        "GIT_CONFIG_KEY_0": "http.extraHeader",
        "GIT_CONFIG_VALUE_0": f"Authorization: Basic {base64.b64encode(f'git:{TOKEN}'.encode()).decode()}",
    }


def measure_round(base: str, source: Path, route: Environment, pid: int) -> Iterator[tuple[str, float, float]]:
    """Yield each step's name, its duration in seconds, and the CPU seconds of the sidecar and review."""
    clone, target = source.with_name("clone"), source.with_name("target.git")
    run_git(source.parent, "init", "--bare", "-b", "main", target)
    # A push with a root commit would be held, so the target starts with that one.
    root_commit = run_git(source, "rev-list", "--max-parents=0", "main").strip()
    run_git(source, "push", target, f"{root_commit}:refs/heads/main")
    for name, directory, *arguments in (
        ("clone", source.parent, "clone", "--bare", f"{base}{source}", clone),
        ("fetch with nothing new", clone, "fetch", "origin", "main:main"),
        ("push all but the first commit", clone, "push", f"{base}{target}", "main:refs/heads/agent/work"),
    ):
        start, cpu_before = time.perf_counter(), get_cpu_seconds(pid)
        subprocess.run(
            [require_program("git"), *arguments, "--quiet"],
            cwd=directory,
            env=route | ENVIRONMENT,
            check=True,
            timeout=120,
        )
        yield name, time.perf_counter() - start, get_cpu_seconds(pid) - cpu_before
    assert run_git(target, "rev-parse", "agent/work") == run_git(source, "rev-parse", "main")
    for path in (clone, target):
        shutil.rmtree(path)


def measure_transports(directory: Path, server: GitServer, pki: Pki, quick: bool) -> None:
    sshd, commits = Sshd(), 100 if quick else 1000
    tiny, large = create_repository(server.root / "tiny.git"), make_large_repository(server.root / "large.git", commits)
    repositories = ("tiny", tiny, 3 if quick else 15), (f"{commits * 100 // 1024} MiB", large, 1 if quick else 3)
    bases = {"HTTPS": f"https://127.0.0.1:{server.port}", "SSH": f"ssh://{ssh.LOGIN}:{sshd.port}"}
    print("| Over | Repository | Git | Direct | Outgate | Ratio | Outgate's CPU |\n|---|---|---|---|---|---|---|")
    with start_outgate(directory, sshd, server, pki) as (proxied_environment, pid):
        for transport, base in bases.items():
            for size, source, rounds in repositories:
                samples = defaultdict(list)
                for route in (make_direct_environment(sshd, pki), proxied_environment) * rounds:
                    for name, *timings in measure_round(base, source, route, pid):
                        samples[name].append(timings)
                for name, both in samples.items():
                    plain, proxied, cpu = (
                        statistics.median(sample[field] for sample in both[route::2]) * 1000
                        for route, field in ((0, 0), (1, 0), (1, 1))
                    )
                    figures = f"{plain:,.0f} ms | {proxied:,.0f} ms | {proxied / plain:.2f} | {cpu:,.0f} ms"
                    print(f"| {transport} | {size} | {name} | {figures} |", flush=True)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a tenth of the size, to check that it runs")
    quick = parser.parse_args().quick
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "repos").mkdir()
        pki = Pki(directory / "pki")
        async with GitServer(directory / "repos", pki.create_server_context("127.0.0.1")) as server:
            await asyncio.to_thread(measure_transports, directory, server, pki, quick)


if __name__ == "__main__":
    asyncio.run(main())
