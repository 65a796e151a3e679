"""Fakes of hosted APIs. Each checks the credential where the API's documentation puts it."""

import json
import secrets
from base64 import b64encode
from urllib.parse import parse_qsl

import jwt
from aiohttp import web
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support import aws

TELEGRAM_TOKEN = "123456:telegram-Real_Secret"
SLACK_TOKEN = "slack-real-secret"
DISCORD_TOKEN = "discord.real.secret"
DATADOG_KEYS = {"dd-api-key": "datadog-api-secret", "dd-application-key": "datadog-application-secret"}
STRIPE_KEY = "stripe-real-secret"
REGISTRY_PASSWORD = "registry-real-secret"
GOOGLE_ACCOUNT = "agent@project.iam.gserviceaccount.com"
GOOGLE_SCOPE = "https://www.googleapis.com/auth/devstorage.read_only"


def _require(is_authorized: bool, headers: dict[str, str] | None = None) -> None:
    if not is_authorized:
        raise web.HTTPUnauthorized(headers=headers)


def _encode_basic(user_and_password: str) -> str:
    return f"Basic {b64encode(user_and_password.encode()).decode()}"


class HostedApis:
    """`handle` serves every host in `handlers`. `tokens` has the access tokens that are valid."""

    def __init__(self) -> None:
        self.tokens: set[str] = set()
        self._google_key = rsa.generate_private_key(65537, 2048)
        self.handlers = {
            "api.telegram.org": self._serve_telegram,
            "slack.com": self._serve_slack,
            "slack.test": self._serve_slack,
            "discord.com": self._serve_discord_api,
            "gateway.discord.gg": self._serve_discord_gateway,
            "api.datadoghq.com": self._serve_datadog,
            "api.stripe.com": self._serve_stripe,
            "oauth2.googleapis.com": self._serve_google_tokens,
            "storage.googleapis.com": self._serve_google_storage,
            "registry.test": self._serve_registry,
            "auth.registry.test": self._serve_registry_tokens,
            "sts.eu-west-1.amazonaws.com": self._serve_sts,
            "reports.s3.eu-west-1.amazonaws.com": self._serve_s3,
        }

    async def handle(self, request: web.Request) -> web.StreamResponse:
        return await self.handlers[request.host](request)

    def format_google_key_file(self) -> str:
        key = self._google_key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        return json.dumps({"type": "service_account", "client_email": GOOGLE_ACCOUNT, "private_key": key.decode()})

    def _issue_token(self) -> str:
        self.tokens.add(token := secrets.token_urlsafe(24))
        return token

    def _has_issued_token(self, request: web.Request) -> bool:
        return request.headers.get("authorization", "").removeprefix("Bearer ") in self.tokens

    async def _serve_telegram(self, request):
        _require(request.raw_path == f"/bot{TELEGRAM_TOKEN}/sendMessage")
        return web.json_response({"ok": True, "result": {"message_id": 1, "text": (await request.json())["text"]}})

    async def _serve_slack(self, request):
        form = dict(parse_qsl(await request.text()))
        tokens = {form.get("token"), request.headers.get("authorization", "").removeprefix("Bearer ") or None}
        if tokens - {None} != {SLACK_TOKEN}:
            return web.json_response({"ok": False, "error": "invalid_auth"})
        return web.json_response({"ok": True, "messages": [], "message": {"text": form.get("text")}})

    async def _serve_discord_api(self, request):
        _require(request.headers["authorization"] == f"Bot {DISCORD_TOKEN}")
        limit = {"total": 1000, "remaining": 999, "reset_after": 1000, "max_concurrency": 1}
        return web.json_response({"url": "wss://gateway.discord.gg", "shards": 1, "session_start_limit": limit})

    async def _serve_discord_gateway(self, request):
        websocket = web.WebSocketResponse()
        await websocket.prepare(request)
        await websocket.send_json({"op": 10, "d": {"heartbeat_interval": 45000}})
        async for message in websocket:
            event = message.json()
            if event["op"] == 1:
                await websocket.send_json({"op": 11})
            elif event["op"] == 2 and event["d"]["token"] == DISCORD_TOKEN:
                ready = {"session_id": "a", "resume_gateway_url": "", "user": {"username": "agent"}, "guilds": []}
                await websocket.send_json({"op": 0, "s": 1, "t": "READY", "d": ready})
            else:
                await websocket.close(code=4004)
        return websocket

    async def _serve_datadog(self, request):
        _require(all(request.headers.get(name) == key for name, key in DATADOG_KEYS.items()))
        return web.json_response([{"name": "latency", "query": "avg(last_5m):a > 1", "type": "metric alert"}])

    async def _serve_stripe(self, request):
        _require(request.headers["authorization"] == _encode_basic(f"{STRIPE_KEY}:"))
        return web.json_response({"object": "balance"})

    async def _serve_google_tokens(self, request):
        form = dict(parse_qsl(await request.text()))
        assert form["grant_type"] == "urn:ietf:params:oauth:grant-type:jwt-bearer"
        audience = "https://oauth2.googleapis.com/token"
        public_key = jwt.Key.load(self._google_key.public_key(), "RS256")
        claims = jwt.decode(form["assertion"], public_key, ["RS256"], audience=audience)
        assert (claims["iss"], claims["scope"]) == (GOOGLE_ACCOUNT, GOOGLE_SCOPE)
        assert claims["exp"] - claims["iat"] <= 3600
        return web.json_response({"access_token": self._issue_token(), "token_type": "Bearer", "expires_in": 3600})

    async def _serve_google_storage(self, request):
        _require(self._has_issued_token(request) and "x-goog-api-key" not in request.headers)
        return web.json_response({"name": "reports"})

    async def _serve_registry(self, request):
        challenge = 'Bearer realm="https://auth.registry.test/token",service="registry.test"'
        _require(self._has_issued_token(request), {"WWW-Authenticate": challenge})
        return web.json_response({"name": "acme/widget", "tags": ["v1"]})

    async def _serve_registry_tokens(self, request):
        _require(request.headers["authorization"] == _encode_basic(f"robot:{REGISTRY_PASSWORD}"))
        token = self._issue_token()
        return web.json_response({"token": token, "access_token": token, "expires_in": 300})

    async def _serve_sts(self, request):
        _require("Credential=AKIATESTONLYBASEKEYS/" in request.headers["authorization"])
        return web.Response(
            content_type="text/xml",
            text=f"""<AssumeRoleResponse xmlns="https://sts.amazonaws.com/doc/2011-06-15/">
              <AssumeRoleResult><Credentials>
                <AccessKeyId>{aws.KEYS["access_key"]}</AccessKeyId>
                <SecretAccessKey>{aws.KEYS["secret_key"]}</SecretAccessKey>
                <SessionToken>
                  {aws.KEYS["session_token"]}
                </SessionToken>
                <Expiration>2099-01-01T00:00:00Z</Expiration>
              </Credentials></AssumeRoleResult>
            </AssumeRoleResponse>""",
        )

    async def _serve_s3(self, request):
        headers = {name.lower(): value for name, value in request.headers.items()}
        aws.verify_signature("s3", request.method, request.raw_path, headers, b"")
        return web.Response(text="report")
