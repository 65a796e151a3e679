"""The background tasks of `GrantCache` end with it, and an exception in one is logged and recovered from."""

import asyncio

import pytest

from outgate_sidecar import event_loop
from outgate_sidecar.credentials import grant_cache, single_flight
from outgate_sidecar.credentials.backend import VaultSealedError
from outgate_sidecar.credentials.file_backend import FileBackend
from tests.support.credentials import CredentialClient, build_credential_spec
from tests.support.prerequisites import wait_until


class FaultyBackend(FileBackend):
    is_broken = True
    is_sealed = False

    async def read_secret(self, credential, previous):
        if self.is_broken:
            raise ZeroDivisionError
        return await super().read_secret(credential, previous)

    async def check_seal(self):
        if self.is_sealed:
            raise VaultSealedError


@pytest.fixture(autouse=True)
def short_intervals(monkeypatch):
    monkeypatch.setattr(event_loop, "RESTART_DELAY_SECONDS", 0.01)
    monkeypatch.setattr(single_flight, "RETRY_SECONDS", 0.01)
    monkeypatch.setattr(grant_cache, "SEAL_CHECK_INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr(grant_cache, "CLOSE_TIMEOUT_SECONDS", 0.05)


async def test_masking_loop_resumes_after_exception(credential_env, caplog):
    backend = FaultyBackend(b"api: first-secret")
    client = credential_env.start_client(backend, build_credential_spec())
    await wait_until(lambda: "ZeroDivisionError" in caplog.text)
    backend.is_broken = False
    await wait_until(lambda: client.is_masked("first-secret"))


async def test_seal_is_detected_while_another_loop_keeps_failing(credential_env, caplog, monkeypatch):
    backend = FaultyBackend(b"api: first-secret")
    backend.is_broken = False
    monkeypatch.setattr(grant_cache, "register_masked_value", lambda *_: 1 / 0)
    client = credential_env.start_client(backend, build_credential_spec())
    await wait_until(lambda: "ZeroDivisionError" in caplog.text)
    backend.is_sealed = True
    await wait_until(lambda: client.grant_cache.sealed)


async def test_close_cancels_pending_read_and_refuses_its_caller():
    read_tasks = []

    class StalledBackend(FileBackend):
        async def read_secret(self, credential, previous):
            read_tasks.append(asyncio.current_task())
            await asyncio.Event().wait()

    client = CredentialClient(StalledBackend(b""), build_credential_spec())
    refusal_task = asyncio.create_task(client.get_refusal_detail())
    await wait_until(lambda: read_tasks)
    await client.grant_cache.close()
    assert [task.cancelled() for task in read_tasks] == [True]
    assert "session has ended" in await refusal_task
