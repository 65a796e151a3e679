"""An on-call receiver for Outgate's webhook channel. It needs only Python's standard library.

It prints each card with the command that answers it:

    python webhook-receiver.py serve
    python webhook-receiver.py approve|deny ID NAME

WEBHOOK_SECRET is the channel's secret. Whoever has it can approve in any name, so a real receiver authenticates people.
"""

import base64
import hmac
import json
import os
import sys
import tempfile
import time
import urllib.error
import urllib.request
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

KEY = base64.b64decode(os.environ["WEBHOOK_SECRET"].strip().removeprefix("whsec_"))
CARDS = Path(tempfile.gettempdir(), "outgate-cards")
MAX_BODY_BYTES = 16 * 2**20
MAX_CLOCK_SKEW_SECONDS = 300


def compute_signature(message_id: str, timestamp: str, body: bytes) -> str:
    digest = hmac.digest(KEY, f"{message_id}.{timestamp}.".encode() + body, "sha256")
    return f"v1,{base64.b64encode(digest).decode()}"


class EventHandler(BaseHTTPRequestHandler):
    timeout = 10

    def do_POST(self) -> None:
        body = self.rfile.read(max(0, min(int(self.headers.get("content-length", 0)), MAX_BODY_BYTES)))
        is_authentic = self.verify_signature(body)
        if is_authentic:
            handle_event(json.loads(body))
        self.send_response(204 if is_authentic else 401)
        self.end_headers()

    def verify_signature(self, body: bytes) -> bool:
        timestamp = self.headers.get("webhook-timestamp", "")
        expected = compute_signature(self.headers.get("webhook-id", ""), timestamp, body).encode()
        signatures = self.headers.get("webhook-signature", "").encode().split()
        is_signed = any(hmac.compare_digest(signature, expected) for signature in signatures)
        return is_signed and abs(time.time() - int(timestamp)) <= MAX_CLOCK_SKEW_SECONDS


def handle_event(event: dict) -> None:
    data = event["data"]
    cards = [data | data["approval"]] if event["type"] == "approval.pending" else data.get("cards", [])
    for card in cards:
        (CARDS / card["id"]).write_text(json.dumps({"url": data["decisionUrl"], "digest": card["digest"]}))
        # A card quotes the agent, and JSON escapes the control characters in it.
        print(json.dumps({"title": card["title"], "sections": card["sections"]}, indent=2))
        print(f"To answer: python {sys.argv[0]} approve {card['id']} YOUR_NAME", flush=True)


def send_decision(decision: str, approval_id: str, approver: str) -> None:
    card = json.loads((CARDS / approval_id).read_text())
    data = {"approval": approval_id, "decision": decision, "approver": approver, "digest": card["digest"]}
    body = json.dumps({"type": "approval.decision", "data": data}).encode()
    message_id, timestamp = f"msg_{uuid.uuid4().hex}", str(int(time.time()))
    headers = {
        "content-type": "application/json",
        "webhook-id": message_id,
        "webhook-timestamp": timestamp,
        "webhook-signature": compute_signature(message_id, timestamp, body),
    }
    try:
        urllib.request.urlopen(urllib.request.Request(card["url"], body, headers), timeout=10).close()
    except urllib.error.HTTPError as error:
        sys.exit(f"Review answered {error.code}: {error.read().decode()}")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["serve"]:
            CARDS.mkdir(0o700, exist_ok=True)
            address = os.environ.get("HOST", ""), int(os.environ.get("PORT", "8080"))
            ThreadingHTTPServer(address, EventHandler).serve_forever()
        case ["approve" | "deny" as decision, approval_id, approver]:
            send_decision(decision, approval_id, approver)
        case _:
            sys.exit(__doc__)
