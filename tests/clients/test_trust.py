"""Each client, under capture and with only admission's settings, against an intercepted and a passthrough host."""

import asyncio
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import pytest_asyncio

from outgate import events
from tests.support.pod import run_pod
from tests.support.pod_mirror import GREETING, PackageMirror
from tests.support.prerequisites import require_program

pytestmark = pytest.mark.asyncio(loop_scope="module")

HOSTS = ("read.test", "passed.test")
POLICY = {
    "http": [
        {"name": "git", "hosts": ["read.test"], "git": {"repos": ["git/crates", "git/acme/*"], "fetch": True}},
        {"name": "files", "hosts": ["read.test"]},
    ],
    "tcp": [{"name": "passed", "hosts": ["passed.test:443"], "class": "read"}],
}

# Each script runs in an empty home, with the server in $URL, and prints what it fetched.
SCRIPTS = {
    "curl": "curl -fsS $URL/hello",
    "wget": "wget -O- $URL/hello",
    "git": "git clone $URL/git/acme/widget.git && cat widget/README",
    "requests": """$PYTHON -c "import requests; print(requests.get('$URL/hello').text)" """,
    "httpx": """$PYTHON -c "import httpx; print(httpx.get('$URL/hello').text)" """,
    "pip": "$PYTHON -m pip install --disable-pip-version-check -i $URL/simple -t . greeting && cat greeting.py",
    "uv": "$CLIENT pip install --python $PYTHON --default-index $URL/simple --target . greeting && cat greeting.py",
    "npm": "npm install --no-audit --no-update-notifier --prefix . --registry $URL/npm @acme/greeting "
    "&& cat node_modules/@acme/greeting/index.js",
    "node": """node -e "fetch('$URL/hello').then(response => response.text()).then(console.log)" """,
    "cargo": """cargo init --vcs none --name app && echo 'greeting = {version = "1", registry = "own"}' >> Cargo.toml
        CARGO_REGISTRIES_OWN_INDEX=$URL/git/crates.git cargo fetch && cat .cargo/registry/src/*/*/src/lib.rs""",
    "go": "GOPROXY=$URL/go GOSUMDB=off go mod download acme.test/greeting@v1.0.0 && cat go/pkg/mod/acme.test/*/a.go",
    "aws": "/usr/bin/aws --region eu-west-1 --no-sign-request --endpoint-url $URL s3api get-object "
    "--bucket bucket --key hello got && cat got",
    "apt-get": """echo "deb [trusted=yes] $URL/apt /" > sources.list && mkdir -p lists/partial && touch status
        OWN="-o Dir::Etc::SourceList=$HOME/sources.list -o Dir::Etc::SourceParts=- -o Dir::State=$HOME"
        OWN="$OWN -o Dir::State::status=$HOME/status -o Dir::Cache=$HOME -o Acquire::Retries=0"
        apt-get $OWN --error-on=any update && apt-get $OWN download greeting && cat greeting*.deb""",
    "openssl": """printf 'GET /hello HTTP/1.0\\r\\nHost: %s\\r\\n\\r\\n' $HOST |
        openssl s_client -quiet -ignore_unexpected_eof -x509_strict -verify_return_error \
        -verify_hostname $HOST $HOST:443""",
}
PYTHON_CLIENTS = ("requests", "httpx", "pip")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def pod():
    async with run_pod(POLICY) as pod:
        mirrors = {host: PackageMirror(f"https://{host}", pod.directory / host) for host in HOSTS}
        await pod.external.serve(443, lambda r: mirrors[r.url.host].handle(r), pod.pki.create_server_context(*HOSTS))
        # The machine's own settings for apt may name a proxy, or have hooks that clean the machine's cache.
        subprocess.run(
            [*pod.network.nsenter_command, "mount", "-t", "tmpfs", "none", "/etc/apt/apt.conf.d"], check=True
        )
        yield pod


async def assert_both_routes_used(pod, operation):
    """Run `operation`, and assert that read.test was intercepted, passed.test tunnelled, and nothing refused."""
    initial_count = len(await pod.get_events())
    result = await operation()
    new_events = (await pod.get_events())[initial_count:]
    targets = " ".join(event.target for event in new_events if isinstance(event, events.Intent))
    assert " https://read.test/" in targets and "tcp://passed.test:443" in targets
    assert [event for event in new_events if isinstance(event, events.Refused)] == []
    return result


async def fetch_from_both_hosts(pod, name, script, **variables):
    async def fetch_from_host(host):
        home = pod.home / f"{name}-{host}"
        home.mkdir()
        env = {"URL": f"https://{host}", "HOST": host, "HOME": str(home), "PYTHON": sys.executable, **variables}
        assert GREETING in await pod.check_output("sh", "-ec", f"cd; {script}", env=env)

    await assert_both_routes_used(pod, lambda: asyncio.gather(*map(fetch_from_host, HOSTS)))


@pytest.mark.parametrize("client", SCRIPTS)
async def test_a_client_works_with_only_what_admission_sets(pod, client):
    await fetch_from_both_hosts(
        pod, client, SCRIPTS[client], CLIENT="" if client in PYTHON_CLIENTS else require_program(client)
    )


async def test_the_strict_default_context_of_python_accepts_the_chain(pod):
    source = (
        "import ssl, urllib.request as r; context = ssl.create_default_context();"
        "assert context.verify_flags & ssl.VERIFY_X509_STRICT; print(r.urlopen('$URL/hello', context=context).read())"
    )
    await fetch_from_both_hosts(pod, "strict", f'$PYTHON -c "{source}"')


async def test_java_works_and_keeps_the_pods_own_options(pod):
    source = Path(__file__).with_name("programs") / "Fetch.java"
    env = {"JAVA_TOOL_OPTIONS": "-Down=kept -XX:TieredStopAtLevel=1"}
    operation = partial(
        pod.check_output, require_program("java"), source, *(f"https://{host}/hello" for host in HOSTS), env=env
    )
    assert (await assert_both_routes_used(pod, operation)).splitlines() == ["kept", *[GREETING] * 4]


@pytest.mark.parametrize(("host", "status"), [("read.test", 60), ("passed.test", 0)])
async def test_only_passthrough_host_presents_its_own_certificate(pod, host, status):
    assert (await pod.run("curl", "--cacert", pod.pki.file, f"https://{host}/hello")).status == status
