"""Names, other protocols and restarts, under capture."""

import asyncio
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import pytest_asyncio
from aiohttp import web

from outgate import events
from outgate.loader.documents import load_spec
from outgate_sidecar.net.synthetic_addresses import SyntheticAddressMap
from tests.support.pod import SEARCH, run_pod
from tests.support.pod_mirror import PackageMirror
from tests.support.pod_network import EXTERNAL_ADDRESS
from tests.support.prerequisites import require_program

pytestmark = pytest.mark.asyncio(loop_scope="module")

POLICY = {
    "http": [
        {"name": "api", "hosts": ["api.test", "http://api.test", EXTERNAL_ADDRESS]},
        {
            "name": "push",
            "hosts": ["http://git.test:8080"],
            "class": "write",
            "effect": "approve",
            "git": {"repos": ["git/acme/widget"], "push": ["refs/heads/agent/**"]},
        },
    ],
    "tcp": [
        {"name": "mail", "hosts": ["mail.test:25", "a.b.c.d.e.mail.test:25"], "class": "write"},
        {"name": "data", "hosts": ["db.test:5432", "cache.test:6379"], "class": "write"},
    ],
}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def pod():
    async def respond_hello(request):
        return web.Response(text="hello")

    def send_banner(reader, writer):
        writer.write(b"220 ready\n")
        writer.close()

    async with run_pod(POLICY) as pod:
        await pod.external.serve(443, respond_hello, pod.pki.create_server_context("api.test", EXTERNAL_ADDRESS))
        await pod.external.serve(80, respond_hello)
        async with await asyncio.start_server(send_banner, sock=pod.external.listen(25)):
            yield pod
        assert " ERROR " not in pod.log.read_text()


@pytest_asyncio.fixture(loop_scope="module")
async def new_events(pod):
    """A function that returns the events of one type that were recorded during the test."""
    initial_count = len(await pod.get_events())

    async def get_new_events(event_type):
        return [event for event in (await pod.get_events())[initial_count:] if isinstance(event, event_type)]

    return get_new_events


@pytest.mark.parametrize("compiler", ["gcc", "musl-gcc"])
async def test_name_resolves_under_ndots_5_without_extra_queries_and_banner_arrives(pod, new_events, compiler):
    client = pod.home / compiler
    subprocess.run(
        [require_program(compiler), "-o", client, Path(__file__).with_name("programs") / "resolve.c"], check=True
    )
    pod.external.dns_queries.clear()
    # With one attempt and a long timeout, an unanswered query fails the test.
    with (pod.directory / "etc/resolv.conf").open("a") as resolver:
        resolver.write("options attempts:1 timeout:30\n")
    for name in ("mail.test", "Mail.Test.", "a.b.c.d.e.mail.test"):
        assert await asyncio.wait_for(pod.check_output(client, name, 25), 20) == "220 ready\n"
    assert [event.target for event in await new_events(events.Intent)] == [
        *["tcp://mail.test:25"] * 2,
        f"tcp://{name}:25",
    ]
    assert (await new_events(events.Refused), set(pod.external.dns_queries)) == ([], {"mail.test", name})


async def test_unlisted_host_is_refused_without_upstream_dns_query(pod):
    refusal = json.loads(await pod.check_output("curl", "-sS", "https://stolen-data.elsewhere.test/a"))
    assert refusal["reason"] == "no-rule" and "https://stolen-data.elsewhere.test/a" in refusal["detail"]
    assert not any("stolen" in name for name in pod.external.dns_queries)


@pytest.mark.parametrize("url", ["http://api.test/", f"https://{EXTERNAL_ADDRESS}/"])
async def test_cleartext_and_a_listed_address_work(pod, url):
    assert await pod.check_output("curl", "-fsS", url) == "hello"


async def test_the_agent_finds_outgate_internal_by_name(pod):
    page = json.loads(await pod.check_output("curl", "-fsS", "http://outgate.internal/"))
    assert [rule["name"] for rule in page["tcp"]] == ["mail", "data"]


async def test_psql_goes_through_a_tcp_rule_and_only_by_its_name(pod, new_events, postgres):
    await pod.external.forward(5432, postgres.rpartition("/")[0])
    psql = (require_program("psql"), "--username=postgres", "--no-align", "--tuples-only", "--command")
    assert await pod.check_output(*psql, "SELECT repeat('x', 3000000)", "--host=db.test") == "x" * 3_000_000 + "\n"
    assert (await pod.run(*psql, "SELECT 1", "--host=other.test")).status == 2
    assert [event.target for event in await new_events(events.Refused)] == ["tcp://other.test:5432"]
    assert [event.target for event in await new_events(events.Intent)] == ["tcp://db.test:5432"]


async def test_redis_cli_goes_through_a_tcp_rule_until_the_rule_is_removed(pod, new_events):
    options = ("--bind", EXTERNAL_ADDRESS, "--protected-mode", "no", "--save", "", "--dir", pod.home)
    await pod.external.start_server(6379, require_program("redis-server"), *options)
    redis = (require_program("redis-cli"), "-h", "cache.test")
    subscriber = await pod.spawn(*redis, "SUBSCRIBE", "news")
    await subscriber.stdout.readuntil(b"1\n")
    assert await pod.check_output(*redis, "PUBLISH", "news", "hello") == "1\n"
    await subscriber.stdout.readuntil(b"hello\n")

    await pod.apply_policy(POLICY | {"tcp": POLICY["tcp"][:1]})
    assert await subscriber.wait() == 1
    assert "no-rule" in [event.fault for event in await new_events(events.Outcome)]
    await pod.apply_policy(POLICY)


async def test_a_large_push_under_an_approval_rule_needs_exactly_one_approval(pod, new_events):
    mirror = PackageMirror("", pod.directory / "mirror")
    await pod.external.serve(8080, mirror.handle)
    script = """git init -q work && cd work && head -c 5242880 /dev/urandom > large && git add large
        git -c user.name=a -c user.email=a@acme.test commit -qm large && git rev-parse HEAD
        git push -q http://git.test:8080/git/acme/widget.git HEAD:refs/heads/agent/fix"""
    push = asyncio.create_task(pod.check_output("sh", "-ec", script))
    await pod.review.submit_vote((await pod.review.wait_for_card())["id"])
    assert await push == (mirror.directory / "acme/widget.git/refs/heads/agent/fix").read_text()
    assert len(await new_events(events.Held)) == 1


async def test_synthetic_address_of_short_name_maps_to_fqdn_after_restart():
    fqdn = "postgres.data.svc.cluster.local"
    policy = load_spec({"tcp": [{"name": "db", "hosts": [f"{fqdn}:5432"], "class": "write"}]})
    assert (
        SyntheticAddressMap(SEARCH).get_host(
            SyntheticAddressMap(SEARCH).allocate_address(f"postgres.data.{SEARCH[0]}"), policy
        )
        == fqdn
    )


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])
async def test_running_client_continues_after_sidecar_restart(pod, signal_number):
    # The client retains the loaded CA, an open connection and a resolved address.
    source = """if True:
        import httpx, socket, sys
        client, mail = httpx.Client(timeout=60), socket.gethostbyname("mail.test")
        for _ in sys.stdin:
            banner = socket.create_connection((mail, 25)).recv(3).decode()
            print(banner, client.get("https://api.test").text, flush=True)
    """
    client = await pod.spawn(sys.executable, "-c", source)

    async def send_requests():
        client.stdin.write(b"\n")
        return await client.stdout.readline() or await client.stderr.read()

    assert await send_requests() == b"220 hello\n"
    assert await pod.stop_sidecar(signal_number) == (0 if signal_number == signal.SIGTERM else -signal_number)
    assert (await pod.run("curl", f"http://{EXTERNAL_ADDRESS}/")).status == 7
    await pod.start_sidecar()
    assert await send_requests() == b"220 hello\n"
