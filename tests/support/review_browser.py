"""Vault's OIDC provider, and login to the review page with Chromium."""

import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Self

import aiohttp
from aiohttp import web
from playwright.async_api import Browser, Page, async_playwright
from yarl import URL

from tests.support.prerequisites import require_program
from tests.support.vault import VaultServer

PHONE = {"viewport": {"width": 390, "height": 844}, "is_mobile": True, "has_touch": True}
DESKTOP = {"viewport": {"width": 1200, "height": 800}}
_PASSWORD = secrets.token_hex(8)


class IdentityProvider:
    """An async context manager. `settings` is the value for review's `oidc`.

    Vault issues the codes and tokens. Its binary has no web UI, so this class serves the login form and proxies all
    other requests. It listens on loopback and advertises `host`.
    """

    def __init__(self, vault: VaultServer, page_url: str, directory: Path, host: str = "127.0.0.1") -> None:
        self._vault, self._page_url, self._directory, self._host = vault, page_url, directory, host
        self._name = f"review{secrets.token_hex(3)}"

    async def __aenter__(self) -> Self:
        self._http = aiohttp.ClientSession(self._vault.address)
        app = web.Application()
        app.add_routes(
            [
                web.route("*", "/ui/{rest:.*}", self._serve_login_form),
                web.route("*", "/v1/{rest:.*}", self._proxy_to_vault),
            ]
        )
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        url, name, write = f"http://{self._host}:{self._runner.addresses[0][1]}", self._name, self._vault.write
        write(f"sys/auth/{name}", type="userpass")
        template = '{"email": {{identity.entity.metadata.email}}, "groups": {{identity.entity.groups.names}}}'
        write(f"identity/oidc/scope/{name}", template=template)
        write(
            f"identity/oidc/client/{name}",
            redirect_uris=[f"{self._page_url}/login/callback"],
            assignments=["allow_all"],
        )
        client = self._vault.call("GET", f"identity/oidc/client/{name}")["data"]
        write(
            f"identity/oidc/provider/{name}",
            issuer=url,
            allowed_client_ids=[client["client_id"]],
            scopes_supported=[name],
        )
        (self._directory / name).write_text(client["client_secret"])
        self.settings = {
            "issuer": f"{url}/v1/identity/oidc/provider/{name}",
            "clientId": client["client_id"],
            "clientSecretFile": str(self._directory / name),
            "scopes": [name],
        }
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._runner.cleanup()
        await self._http.close()

    def enroll_user(self, user: str, group: str | None = None) -> None:
        """Create USER@example.test. `group` is set to contain only that user."""
        write = self._vault.write
        write(f"auth/{self._name}/users/{user}", password=_PASSWORD)
        entity = write(f"auth/{self._name}/login/{user}", password=_PASSWORD)["auth"]["entity_id"]
        write(f"identity/entity/id/{entity}", metadata={"email": f"{user}@example.test"})
        if group:
            write(f"identity/group/name/{group}", member_entity_ids=[entity])

    async def _serve_login_form(self, request: web.Request) -> web.Response:
        if request.method == "GET":
            form = '<form method="post"><input name="user"><input name="password"><button>Sign in</button></form>'
            return web.Response(text=form, content_type="text/html")
        form = await request.post()
        login = await self._http.post(
            f"/v1/auth/{self._name}/login/{form['user']}", json={"password": form["password"]}
        )
        token = {"X-Vault-Token": (await login.json())["auth"]["client_token"]}
        path = f"/v1/identity/oidc/provider/{self._name}/authorize"
        granted = await (await self._http.get(path, params=request.query, headers=token)).json()
        raise web.HTTPSeeOther(URL(request.query["redirect_uri"]).with_query(granted))

    async def _proxy_to_vault(self, request: web.Request) -> web.Response:
        headers = {name: request.headers[name] for name in ("Authorization", "Content-Type") if name in request.headers}
        reply = await self._http.request(request.method, request.rel_url, data=await request.read(), headers=headers)
        return web.Response(status=reply.status, body=await reply.read(), content_type=reply.content_type)


@asynccontextmanager
async def launch_chromium() -> AsyncIterator[Browser]:
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=require_program("chromium"), args=["--no-proxy-server"]
        )
        try:
            yield browser
        finally:
            await browser.close()


async def log_in(browser: Browser, url: str, user: str, **device: object) -> Page:
    """Open `url` in a new browser context, log in, and wait for the redirect back to `url`."""
    page = await browser.new_page(**device)
    await page.goto(url)
    await submit_login_form(page, user)
    await page.wait_for_url(url)
    return page


async def submit_login_form(page: Page, user: str) -> None:
    await page.fill("[name=user]", user)
    await page.fill("[name=password]", _PASSWORD)
    await page.click("button")
