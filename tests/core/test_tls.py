import asyncio
import ssl
import subprocess

import pytest

from outgate.tls import create_client_context
from tests.support.pki import Pki
from tests.support.prerequisites import require_program


async def run_handshake(server_context, client_context, host="vault.test"):
    async with await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1", ssl=server_context) as server:
        address = server.sockets[0].getsockname()
        _, writer = await asyncio.open_connection(*address, ssl=client_context, server_hostname=host)
        certificate = writer.get_extra_info("peercert")
        writer.close()
        return certificate["subjectAltName"]


def issue_with_openssl(directory):
    request = f"{require_program('openssl')} req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    leaf = "-CA ca.pem -CAkey ca.key -addext subjectAltName=DNS:vault.test -addext basicConstraints=CA:FALSE"
    for name, options in (("ca", ""), ("leaf", leaf)):
        command = f"{request} -subj /CN={name} -keyout {name}.key -out {name}.pem {options}"
        subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(directory / "leaf.pem", directory / "leaf.key")
    return context


def issue_without_key_identifiers(directory):
    return Pki(directory).create_server_context("vault.test")


@pytest.mark.parametrize("issue", [issue_with_openssl, issue_without_key_identifiers])
async def test_ca_that_strict_mode_rejects_is_accepted(issue, tmp_path):
    server_context, ca_file = issue(tmp_path), tmp_path / "ca.pem"
    with pytest.raises(ssl.SSLCertVerificationError):
        await run_handshake(server_context, ssl.create_default_context(cafile=ca_file))
    for context in (create_client_context(ca_file=ca_file), create_client_context(ca_pem=ca_file.read_text())):
        assert await run_handshake(server_context, context) == (("DNS", "vault.test"),)


async def test_other_ca_and_other_host_name_are_rejected(tmp_path):
    pki = Pki(tmp_path / "trusted")
    context = create_client_context(ca_pem=pki.pem)
    with pytest.raises(ssl.SSLCertVerificationError):
        await run_handshake(Pki(tmp_path / "other").create_server_context("vault.test"), context)
    with pytest.raises(ssl.SSLCertVerificationError):
        await run_handshake(pki.create_server_context("other.test"), context)
