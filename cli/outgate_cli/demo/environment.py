"""Startup of the demo's servers, local deployment and HTTP client, all on loopback."""

import ssl
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
from aiohttp import web
from cryptography.hazmat.primitives.serialization import Encoding

from outgate.loader.documents import load_spec
from outgate.task import Task
from outgate.tls import create_client_context
from outgate_cli.demo.approver import WebhookApprover
from outgate_cli.demo.helpdesk import HOST, Helpdesk
from outgate_cli.local_deployment import LocalConfig, LocalDeployment, start_deployment
from outgate_sidecar.credentials.backend_factories import create_file_backend
from outgate_sidecar.net.ca import CertificateAuthority

POLICY = files(__package__).joinpath("policy.yaml").read_text()
TASK = Task(summary="Answer ticket 91 from customer 7.")


@dataclass(frozen=True)
class DemoEnvironment:
    """The running demo. `agent` is configured only from the variables that `outgate run` sets."""

    helpdesk: Helpdesk
    approver: WebhookApprover
    deployment: LocalDeployment
    agent: aiohttp.ClientSession
    url: str
    spec: dict[str, Any]


@asynccontextmanager
async def start_environment() -> AsyncIterator[DemoEnvironment]:
    async with AsyncExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="outgate-demo-")))

        async def start_server(
            handler: Callable[[web.BaseRequest], Awaitable[web.Response]], tls: ssl.SSLContext | None
        ) -> int:
            runner = web.ServerRunner(web.Server(handler), shutdown_timeout=0.1)
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
            return int(runner.addresses[0][1])

        helpdesk, approver, ca = Helpdesk(), WebhookApprover(), CertificateAuthority(directory / "helpdesk-ca.pem")
        ca.get_server_context(HOST).set_alpn_protocols(["http/1.1"])
        host = f"{HOST}:{await start_server(helpdesk.handle_request, ca.get_server_context(HOST))}"
        document = msgspec.yaml.decode(POLICY)
        for rule in document["spec"]["http"]:
            rule.update(hosts=[host], upstreamCA={"pem": ca.certificate.public_bytes(Encoding.PEM).decode()})
        config = LocalConfig(
            name=document["metadata"]["name"],
            spec=load_spec(document["spec"]).spec,
            secret_backend=create_file_backend(msgspec.json.encode({"helpdesk": helpdesk.token})),
            task=TASK,
            review_config=approver.write_config(directory, await start_server(approver.handle_request, None)),
            resolve={HOST: "127.0.0.1"},
        )
        deployment = await stack.enter_async_context(start_deployment(config))
        environment = deployment.environment
        agent = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=create_client_context(ca_file=environment["SSL_CERT_FILE"])),
            headers={"Authorization": f"Bearer {environment['HELPDESK_TOKEN']}"},
            proxy=environment["https_proxy"],
        )
        yield DemoEnvironment(
            helpdesk,
            approver,
            deployment,
            await stack.enter_async_context(agent),
            f"https://{host}/mcp",
            document["spec"],
        )
