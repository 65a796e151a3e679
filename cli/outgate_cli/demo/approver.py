"""The demo's webhook receiver, which verifies card signatures and submits signed votes."""

import asyncio
import base64
import secrets
from datetime import UTC, datetime
from pathlib import Path

import aiohttp
import msgspec
import standardwebhooks
from aiohttp import web

from outgate_review.channels.channel import CALLBACK_PATH
from outgate_review.channels.webhook import CardEvent
from outgate_review.schemas import ApprovalInfo

CHANNEL = "on-call"


class WebhookApprover:
    def __init__(self) -> None:
        self._secret = "whsec_" + base64.b64encode(secrets.token_bytes(32)).decode()
        self._signer = standardwebhooks.Webhook(self._secret)
        self.cards: asyncio.Queue[ApprovalInfo] = asyncio.Queue()

    def write_config(self, directory: Path, port: int) -> Path:
        (directory / "webhook.secret").write_text(self._secret)
        webhook = {"url": f"http://127.0.0.1:{port}/", "secretFile": str(directory / "webhook.secret")}
        (directory / "review.yaml").write_bytes(
            msgspec.yaml.encode({"channels": [{"name": CHANNEL, "webhook": webhook}]})
        )
        return directory / "review.yaml"

    async def handle_request(self, request: web.BaseRequest) -> web.Response:
        body = await request.read()
        self._signer.verify(body, dict(request.headers))
        event = msgspec.json.decode(body, type=CardEvent)
        if event.type == "approval.pending":
            self.cards.put_nowait(event.data.approval)
        return web.Response()

    async def submit_vote(self, review_url: str, approval_id: str, decision: str, comment: str = "") -> None:
        data = {"approval": approval_id, "decision": decision, "approver": "on-call", "comment": comment}
        body = msgspec.json.encode({"type": "approval.decision", "data": data}).decode()
        id, now = f"msg_{secrets.token_hex(8)}", datetime.now(UTC)
        headers = {
            "content-type": "application/json",
            "webhook-id": id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": self._signer.sign(id, now, body),
        }
        async with aiohttp.request(
            "POST", review_url + CALLBACK_PATH.format(name=CHANNEL), data=body, headers=headers
        ) as response:
            response.raise_for_status()
