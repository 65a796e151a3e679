"""How long one large body delays another connection: `bench/run.sh stalls [--only NAME ...]`.

A probe sends small requests, 2 ms apart, while the sidecar processes the body. The figure is its longest wait.
"""

import argparse
import asyncio
import json
import sys
from typing import NamedTuple

from aiohttp import web

from outgate.task import Task
from tests.support.pod import Pod, run_pod

MAX_WAIT_MILLISECONDS = 50
# Prints "ready", sends requests until its input closes, and prints the longest wait in milliseconds.
PROBE = """
import http.client, select, sys, time
connection, waits = http.client.HTTPConnection("api.test"), []
while not select.select([sys.stdin], [], [], 0.002)[0]:
    start = time.perf_counter()
    connection.request("GET", "/probe")
    connection.getresponse().read()
    waits.append(time.perf_counter() - start)
    if len(waits) == 5:
        print("ready", flush=True)
print(max(waits[5:], default=0) * 1e3)
"""
RULE_FIELDS = {
    "probe": {"methods": ["GET"]},
    "when": {"when": "has(body.messages)"},
    "guard": {"guard": ["$.to"], "class": "write"},
    "upload": {"class": "write"},
    "redact": {"redact": ["$.messages[*].role"]},
}


class Load(NamedTuple):
    """The document is the response if `rule` is `redact`, and otherwise the request."""

    title: str
    rule: str
    message_count: int
    text_bytes: int


LOADS = {
    "guard": Load("50,000 messages, 4 MB, under a guard", "guard", 50_000, 50),
    "when": Load("50,000 messages, 4 MB, under `when`", "when", 50_000, 50),
    "values": Load("160,000 messages, 32 MB, under `when`", "when", 160_000, 165),
    "text": Load("One text of 32 MB, under `when`", "when", 1, 32_000_000),
    "upload": Load("An upload of 1 MB, scanned for secrets", "upload", 5000, 165),
    "redact": Load("A response of 8.6 MB, under `redact`", "redact", 100_000, 55),
}


def make_document(load: Load) -> bytes:
    text = ("lorem ipsum, 1234 " * (load.text_bytes // 18 + 1))[: load.text_bytes - 4] + "\N{ROCKET}"
    document = {"to": "a@b.test", "messages": [{"role": "user", "content": text}] * load.message_count}
    return json.dumps(document, ensure_ascii=False, separators=(",", ":")).encode()


async def measure_longest_wait(pod: Pod, load: Load) -> float:
    (pod.home / "document").write_bytes(make_document(load))
    probe = await pod.spawn(sys.executable, "-c", PROBE)
    await probe.stdout.readline()
    body = "{}" if load.rule == "redact" else "@document"
    options = ("-H", "Content-Type: application/json", "--data-binary", body, "-o", "/dev/null", "-w", "%{http_code}")
    status = await pod.check_output("curl", "-sS", *options, f"http://api.test/{load.rule}")
    assert status == "200", f"{load.title!r} got status {status}"
    probe.stdin.close()
    return float(await probe.stdout.read())


async def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--only", nargs="+", choices=LOADS, default=LOADS)
    parser.add_argument("--runs", type=int, default=2)
    arguments = parser.parse_args()
    common = {"hosts": ["http://api.test"], "methods": ["POST"], "class": "read"}
    rules = [{"name": name, "paths": [f"/{name}"], **common, **fields} for name, fields in RULE_FIELDS.items()]
    async with run_pod({"http": rules}, task=Task("Write to a@b.test.")) as pod:

        async def handle_request(request: web.BaseRequest) -> web.StreamResponse:
            while await request.content.readany():
                pass
            return web.FileResponse(pod.home / "document") if request.path == "/redact" else web.Response(text="ok")

        await pod.external.serve(80, handle_request)
        print("| Load | Longest wait, ms: the best and the worst run |\n|---|---|")
        for load in map(LOADS.get, arguments.only):
            waits = [await measure_longest_wait(pod, load) for _ in range(arguments.runs)]
            result = "met" if min(waits) <= MAX_WAIT_MILLISECONDS else "MISSED"
            print(f"| {load.title} | {min(waits):.0f} to {max(waits):.0f}: {result} |", flush=True)


if __name__ == "__main__":
    asyncio.run(main())
