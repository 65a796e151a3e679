"""The servers outside the agent's pod. Received traffic is logged as JSON Lines, which the tests read.

It serves DNS for the zone `test`, HTTPS for every name in it, the on-call webhook and a third-party admission webhook,
and it listens for TCP, UDP and ICMP.
"""

import asyncio
import json
import os
import socket
import ssl
from base64 import b64encode

import dns.message
import dns.rdatatype
import dns.rrset
from aiohttp import web

ADDRESS = os.environ["POD_IP"]
LISTENER_PORT = 7000


def log_event(kind, peer, **fields):
    print(json.dumps({"kind": kind, "peer": peer, **fields}), flush=True)


async def serve_http(request):
    if request.path.startswith("/mutate/"):
        review = await request.json()
        patch = b64encode(bytes.fromhex(request.path.removeprefix("/mutate/"))).decode()
        response = {"uid": review.pop("request")["uid"], "allowed": True, "patchType": "JSONPatch", "patch": patch}
        return web.json_response(review | {"response": response})
    headers = {name.lower(): value for name, value in request.headers.items()}
    log_event("http", request.remote, host=request.host, path=request.path, headers=headers, text=await request.text())
    return web.json_response({"path": request.path, "authorization": headers.get("authorization")})


async def serve_tcp(reader, writer):
    log_event("tcp", writer.get_extra_info("peername")[0])
    writer.close()


def serve_datagram(kind, listener):
    data, peer = listener.recvfrom(65536)
    log_event(kind, peer[0], text=data.decode("latin-1"))
    if kind == "dns":
        dns_response = dns.message.make_response(dns.message.from_wire(data))
        question = dns_response.question[0]
        if question.rdtype == dns.rdatatype.A:
            dns_response.answer.append(dns.rrset.from_text(question.name, 5, "IN", "A", ADDRESS))
        listener.sendto(dns_response.to_wire(), peer)


async def main():
    loop = asyncio.get_running_loop()
    for kind, port in [("dns", 53), ("udp", 443), ("udp", LISTENER_PORT), ("icmp", 0)]:
        arguments = (socket.SOCK_DGRAM,) if port else (socket.SOCK_RAW, socket.IPPROTO_ICMP)
        listener = socket.socket(socket.AF_INET, *arguments)
        listener.bind((ADDRESS, port))
        loop.add_reader(listener, serve_datagram, kind, listener)
    for port in (53, LISTENER_PORT):
        await asyncio.start_server(serve_tcp, ADDRESS, port)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("/files/server.pem")
    runner = web.ServerRunner(web.Server(serve_http))
    await runner.setup()
    await web.TCPSite(runner, ADDRESS, 80).start()
    await web.TCPSite(runner, ADDRESS, 443, ssl_context=context).start()
    await asyncio.Event().wait()


asyncio.run(main())
