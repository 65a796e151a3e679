import asyncio
from contextlib import AsyncExitStack

import pytest

from outgate import events
from tests.conformance.drivers import DRIVERS, Driver
from tests.support import shop_database
from tests.support.prerequisites import wait_until
from tests.support.sidecar import SECRET, start_sidecar
from tests.support.sshd import KEY, get_shared_sshd
from tests.support.vault import vault_fixture  # noqa: F401

TOKEN = {"name": "token", "vault": {"mount": "kv", "path": "conformance", "key": "token"}, "inject": {"bearer": {}}}


class ConformanceDeployment:
    """A sidecar and its review service, between one driver's client and server."""

    def __init__(self, driver: Driver, stack: AsyncExitStack) -> None:
        self._driver, self._stack = driver, stack

    async def start(self, source=None, **rule_fields) -> None:
        secrets = {"token": SECRET, "db": shop_database.PASSWORD, **get_shared_sshd().secrets}
        sidecar = start_sidecar(
            self._driver.directory, self.create_spec(**rule_fields), secrets=secrets, backend=source
        )
        self.proxy = self._driver.proxy = await self._stack.enter_async_context(sidecar)
        self.review = self.proxy.review

    def create_spec(self, budget=None, **rule_fields) -> dict:
        """The driver's rule, and a guarded rule for a mail service. That is always held, so it needs no server."""
        driver = self._driver
        rule = {"hosts": [driver.authority], "class": "write", **driver.create_rule(), "name": "tested"}
        mail = {"name": "mail", "hosts": ["http://mail.test"], "methods": ["POST"], "class": "disclose"}
        spec = {
            "vault": {"role": "test"},
            "credentials": [TOKEN, KEY, shop_database.CREDENTIAL],
            "http": [mail | {"guard": ["$.to"], "hold": "0s"}],
        }
        spec.setdefault(driver.section, []).append(rule | rule_fields)
        return spec | ({"budget": budget} if budget else {})

    def start_action(self, payload: str = "first") -> asyncio.Task[None]:
        task = asyncio.create_task(self._driver.perform_action(payload))
        self._stack.callback(task.cancel)
        return task

    async def open_action(self) -> asyncio.Task[None]:
        """Start an action that the server keeps open, and return once its response is flowing."""
        self._driver.keep_open = True
        task = self.start_action()
        await wait_until(self._driver.get_received_payloads)
        await wait_until(lambda: all(context.received_bytes for context in self.proxy.sidecar.gate.open_actions))
        assert not task.done()
        return task

    async def send_mail(self, address: str) -> dict:
        """Return the card of a mail to `address`."""
        response = await self.proxy.client.post("http://mail.test/", json={"to": address})
        return await self.review.get_card(response.json()["approval"])

    async def get_refusal_reasons(self) -> set[str]:
        return {refused.reason for refused in await self.proxy.get_events(events.Refused)}

    async def get_outcomes(self) -> list[events.Outcome]:
        """Wait until no action is open, and check that each intent has exactly one outcome, recorded after it."""
        await wait_until(lambda: not self.proxy.sidecar.gate.open_actions)
        await self.proxy.get_events()
        records = self.review.read_records()
        outcomes = [record for record in records if isinstance(record.body, events.Outcome)]
        intent_numbers = [record.seq for record in records if isinstance(record.body, events.Intent)]
        assert sorted(record.body.intent for record in outcomes) == intent_numbers
        assert all(record.body.intent < record.seq for record in outcomes)
        return [record.body for record in outcomes]

    async def get_faults(self) -> set[str | None]:
        return {outcome.fault for outcome in await self.get_outcomes()}


@pytest.fixture(params=DRIVERS)
async def driver(request, tmp_path):
    instance = DRIVERS[request.param](tmp_path)
    async with AsyncExitStack() as stack:
        await instance.start_server(stack)
        yield instance


@pytest.fixture
async def deployment(driver):
    async with AsyncExitStack() as stack:
        yield ConformanceDeployment(driver, stack)
