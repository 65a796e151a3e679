"""One review service and one browser for each module. Set OUTGATE_SCREENSHOTS to a directory to save each screen."""

import os
import secrets
from functools import partial
from types import SimpleNamespace

import pytest
import pytest_asyncio
from playwright.async_api import expect

from outgate.wire.shared_state import JobState, StoreSubscription, StoreWrite, StoreWriteList, UsageReport
from tests.support.prerequisites import reserve_port
from tests.support.review_browser import DESKTOP, PHONE, IdentityProvider, launch_chromium, log_in
from tests.support.review_replica import ReviewInstallation
from tests.support.vault import vault_fixture  # noqa: F401

ALICE = "alice@example.test"
expect.set_options(timeout=20_000)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def site(vault, tmp_path_factory):
    directory, port = tmp_path_factory.mktemp("page"), reserve_port()
    url = f"http://localhost:{port}"
    async with (
        IdentityProvider(vault, url, directory) as provider,
        ReviewInstallation(directory / "db") as install,
        launch_chromium() as browser,
    ):
        start_review = partial(install.start_replica, port, url=url, oidc=provider.settings)
        review = await start_review()
        provider.enroll_user("alice", "sre")
        provider.enroll_user("bob")
        page = await log_in(browser, url + "/", "alice", base_url=url, **DESKTOP)
        phone = await browser.new_page(base_url=url, storage_state=await page.context.storage_state(), **PHONE)
        script_errors = []
        for device in (page, phone):
            device.on("pageerror", lambda error: script_errors.append(error))
        yield SimpleNamespace(
            url=url,
            review=review,
            auth=install.auth,
            browser=browser,
            page=page,
            phone=phone,
            start_review=start_review,
        )
        assert script_errors == []


@pytest.fixture
def team(site):
    """A new namespace, and the only one that alice can access."""
    site.auth.viewers.clear()
    site.auth.teams[ALICE] = [f"team-{secrets.token_hex(2)}"]
    return site.auth.teams[ALICE][0]


async def record_store_write(sidecar, trace, target="POST https://notes.example.test/pages"):
    await sidecar.send(
        StoreSubscription(
            ask=1, store="notes", mark=StoreWrite(target=target, labels=trace.labels, values=trace.values)
        )
    )
    await sidecar.receive_message(StoreWriteList, ask=1)
    await sidecar.send(UsageReport(ask=1, labels=trace.labels, spent={}))
    await sidecar.receive_message(JobState, ask=1)


async def capture_screenshot(page, name):
    assert await page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]
    if directory := os.environ.get("OUTGATE_SCREENSHOTS"):
        await page.screenshot(path=f"{directory}/{name}.png", full_page=not name.endswith("phone"))


async def check_layouts(site, path, name):
    """Open `path` on both devices, and check that neither scrolls sideways."""
    for page, suffix in ((site.page, ""), (site.phone, "-phone")):
        await page.goto(path)
        await capture_screenshot(page, name + suffix)


async def refresh_page(page):
    """Make the page poll now, as it does when its tab is selected."""
    await page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
