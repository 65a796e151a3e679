"""A webhook receiver, and fakes of Slack and PagerDuty that follow their API documentation.

Each is an async context manager that listens on loopback and advertises `host`. Its `settings` go into a channel's
configuration.
"""

import base64
import hashlib
import hmac
import json
import secrets
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlencode

import aiohttp
from aiohttp import web
from slack_sdk.errors import SlackObjectFormationError
from slack_sdk.models.blocks import Block
from standardwebhooks import Webhook


class _ChannelServer:
    """`failures` is a queue of responses to return first. `attempts` has the time of every request."""

    def __init__(self, directory: Path, host: str = "127.0.0.1") -> None:
        self._directory, self._host = directory, host
        self.failures: list[web.Response] = []
        self.attempts: list[float] = []

    async def __aenter__(self) -> Self:
        app = web.Application(client_max_size=2**24)
        app.router.add_post("/{path:.*}", self._dispatch_request)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://{self._host}:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._runner.cleanup()

    async def _dispatch_request(self, request: web.Request) -> web.Response:
        self.attempts.append(time.monotonic())
        return self.failures.pop(0) if self.failures else await self._handle_request(request)

    async def _handle_request(self, request: web.Request) -> web.Response:
        raise NotImplementedError

    def _write_secret_file(self, secret: str) -> str:
        path = self._directory / f"secret-{secrets.token_hex(4)}"
        path.write_text(secret + "\n")
        return str(path)


class WebhookReceiver(_ChannelServer):
    """`events` has each event with a valid signature, plus its `id` and its `arrived` time."""

    def __init__(self, directory: Path, host: str = "127.0.0.1") -> None:
        super().__init__(directory, host)
        self.secret = "whsec_" + base64.b64encode(secrets.token_bytes(32)).decode()
        self.secret_file = self._write_secret_file(self.secret)
        self.events: list[dict] = []

    @property
    def settings(self) -> dict:
        return {"webhook": {"url": self.url + "/hook", "secretFile": self.secret_file}}

    def get_event_types(self) -> list[str]:
        return [event["type"] for event in self.events]

    async def _handle_request(self, request: web.Request) -> web.Response:
        arrived = time.monotonic()
        event = Webhook(self.secret).verify(await request.read(), dict(request.headers))
        self.events.append(event | {"id": request.headers["webhook-id"], "arrived": arrived})
        return web.Response(status=204)

    def sign_vote(self, approval: str, decision="approve", approver="alice", *, age=0.0, **fields: Any) -> dict:
        """Build a signed vote, as the `message` for `post_to_channel`."""
        data = {"approval": approval, "decision": decision, "approver": approver, **fields}
        body = json.dumps({"type": "approval.decision", "data": data})
        id, timestamp = f"msg_{secrets.token_hex(8)}", time.time() - age
        signature = Webhook(self.secret).sign(id, datetime.fromtimestamp(timestamp, UTC), body)
        headers = {"webhook-id": id, "webhook-timestamp": str(int(timestamp)), "webhook-signature": signature}
        return {"data": body, "headers": headers}


class FakeSlack(_ChannelServer):
    """`messages` has the current content of each message in the channel."""

    CHANNEL = "C0ONCALL"

    def __init__(self, directory: Path, host: str = "127.0.0.1") -> None:
        super().__init__(directory, host)
        self.token, self.signing_secret = f"xoxb-{secrets.token_hex(8)}", secrets.token_hex(16)
        self.messages: list[dict] = []
        self.ephemeral_messages: list[dict] = []
        self.throttled_count = 0
        self._last_post = 0.0

    @property
    def settings(self) -> dict:
        files = {
            "tokenFile": self._write_secret_file(self.token),
            "signingSecretFile": self._write_secret_file(self.signing_secret),
        }
        return {"slack": {"channel": self.CHANNEL, "apiUrl": self.url + "/api/", **files}}

    async def _handle_request(self, request: web.Request) -> web.Response:
        if request.path == "/api/auth.test":
            valid = request.headers.get("Authorization") == f"Bearer {self.token}"
            return web.json_response({"ok": True, "team": "Team"} if valid else {"ok": False, "error": "invalid_auth"})
        call, method = await request.json(), request.path.removeprefix("/api/")
        if method == "chat.postMessage" and time.monotonic() - self._last_post < 1:
            self.throttled_count += 1
            return web.json_response({"ok": False, "error": "ratelimited"}, status=429, headers={"Retry-After": "1"})
        existing = next((message for message in self.messages if message["ts"] == call.get("ts")), None)
        for error, applies in {
            "invalid_auth": request.headers.get("Authorization") != f"Bearer {self.token}",
            "channel_not_found": call.get("channel") != self.CHANNEL,
            "invalid_blocks": not _are_blocks_valid(call.get("blocks", [])),
            "msg_too_long": len(call.get("text", "")) > 4000,
            "message_not_found": method == "chat.update" and not existing,
            "unknown_method": method not in ("chat.postMessage", "chat.update", "chat.postEphemeral"),
        }.items():
            if applies:
                return web.json_response({"ok": False, "error": error})
        if method == "chat.postEphemeral":
            self.ephemeral_messages.append(call)
        elif existing:
            existing.update(call)
        else:
            self._last_post = time.monotonic()
            call["ts"] = f"{time.time():.6f}"
            self.messages.append(call)
        return web.json_response({"ok": True, "channel": self.CHANNEL, "ts": call.get("ts")})

    def sign_click(self, message: dict, action: str, user: str, comment: str | None = None, *, age=0.0) -> dict:
        """Build Slack's request for a button click by `user`, as the `message` for `post_to_channel`."""
        [button] = [element for element in find_elements(message, "button") if element["action_id"] == action]
        input_values = {
            block["block_id"]: {block["element"]["action_id"]: {"type": "plain_text_input", "value": comment}}
            for block in find_elements(message, "input")
        }
        payload = {
            "type": "block_actions",
            "user": {"id": user, "team_id": "T0TEAM"},
            "channel": {"id": self.CHANNEL},
            "container": {"type": "message", "message_ts": message["ts"], "channel_id": self.CHANNEL},
            "message": message,
            "state": {"values": input_values},
            "actions": [button | {"action_ts": f"{time.time():.6f}"}],
        }
        body, timestamp = urlencode({"payload": json.dumps(payload)}), str(int(time.time() - age))
        signature = hmac.new(
            self.signing_secret.encode(), f"v0:{timestamp}:{body}".encode(), hashlib.sha256
        ).hexdigest()
        headers = {"X-Slack-Request-Timestamp": timestamp, "X-Slack-Signature": f"v0={signature}"}
        return {"data": body, "headers": headers | {"Content-Type": "application/x-www-form-urlencoded"}}


def find_elements(tree: Any, kind: str) -> Iterator[dict]:
    """Every Block Kit object of one type."""
    if isinstance(tree, dict) and tree.get("type") == kind:
        yield tree
    for child in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ():
        yield from find_elements(child, kind)


def get_slack_text(message: dict) -> str:
    return "".join(element["text"] for element in find_elements(message, "text"))


def _are_blocks_valid(blocks: list[dict]) -> bool:
    """Validate `blocks` with Slack's SDK, which enforces the field limits."""
    try:
        rendered = [Block.parse(block).to_dict() for block in blocks]
    except SlackObjectFormationError:
        return False
    return len(rendered) <= 50 and all(element["text"] for element in find_elements(blocks, "text"))


class FakePagerDuty(_ChannelServer):
    """`alerts` maps each dedup key to its trigger, with `status` triggered or resolved."""

    def __init__(self, directory: Path, host: str = "127.0.0.1") -> None:
        super().__init__(directory, host)
        self.routing_key = secrets.token_hex(16)
        self.alerts: dict[str, dict] = {}

    @property
    def settings(self) -> dict:
        return {
            "pagerduty": {"url": self.url + "/v2/enqueue", "routingKeyFile": self._write_secret_file(self.routing_key)}
        }

    async def _handle_request(self, request: web.Request) -> web.Response:
        event = await request.json()
        key, action, payload = event.get("dedup_key", ""), event.get("event_action"), event.get("payload", {})
        is_payload_valid = (
            0 < len(payload.get("summary", "")) <= 1024
            and payload.get("source")
            and payload.get("severity") in ("critical", "error", "warning", "info")
        )
        if (
            event.get("routing_key") != self.routing_key
            or request.content_length > 512_000
            or not 0 < len(key) <= 255
            or not (is_payload_valid if action == "trigger" else action in ("acknowledge", "resolve"))
        ):
            return web.json_response({"status": "invalid event", "message": "Event object is invalid"}, status=400)
        if action == "trigger":
            self.alerts[key] = event | {"status": "triggered"}
        elif key in self.alerts:
            self.alerts[key]["status"] = action + "d"
        return web.json_response({"status": "success", "message": "Event processed", "dedup_key": key}, status=202)


async def post_to_channel(url: str, channel: str, message: dict, ssl: Any = True) -> tuple[int, Any]:
    """POST a signed `message` to the channel's callback on the review service at `url`."""
    async with (
        aiohttp.ClientSession() as http,
        http.post(f"{url}/v1/channels/{channel}", ssl=ssl, **message) as response,
    ):
        return response.status, await response.json(content_type=None)
