"""A local review service in a subprocess, and a client for its API."""

import asyncio
import contextlib
import sqlite3
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import msgspec
import yaml

from outgate.events import Event
from outgate.pod import ServiceEndpoint
from outgate.records import frames
from outgate.records.encryption import Unsealer
from outgate_review.auth import TICKET_HEADER
from outgate_review.config import AuditConfig
from outgate_review.keyring import AuditKeyring
from outgate_review.keys import RootKey, load_or_create_key
from outgate_review.schemas import User
from tests.support.prerequisites import OUTGATE, wait_until


class StoredRecord(NamedTuple):
    seq: int
    time: float
    body: Event


class ReviewApiClient:
    """Calls the review API at `url` as any user, and returns decoded JSON."""

    url: str
    keys: RootKey

    async def call_api(
        self, method: str, path: str, body: Any = None, *, user: str = "alice", groups=()
    ) -> tuple[int, Any]:
        headers = {TICKET_HEADER: self.keys.issue_token(User(name=user, groups=tuple(groups)))}
        async with aiohttp.request(method, self.url + path, json=body, headers=headers) as response:
            return response.status, await (response.json() if "json" in response.content_type else response.read())

    async def call_ok(self, method: str, path: str, body: Any = None, **identity: Any) -> Any:
        status, result = await self.call_api(method, path, body, **identity)
        assert status == 200, result
        return result

    async def list_pending(self) -> list[dict]:
        """Return the newest page of pending cards, oldest first."""
        return (await self.call_ok("GET", "/v1/approvals"))[::-1]

    async def wait_for_card(self) -> dict:
        """Wait for a pending card, and return the details of the newest."""
        return await self.get_card((await wait_until(self.list_pending))[-1]["id"])

    async def get_card(self, id: str) -> dict:
        return await self.call_ok("GET", f"/v1/approvals/{id}")

    async def submit_vote(self, id: str, decision: str = "approve", comment: str = "", **identity: Any) -> dict:
        """`decision` is approve, deny or stop."""
        return await self.call_ok(
            "POST", f"/v1/approvals/{id}/decisions", {"decision": decision, "comment": comment}, **identity
        )

    async def list_sessions(self) -> list[dict]:
        """Newest first."""
        return await self.call_ok("GET", "/v1/sessions")

    async def fetch_export(self, query: str = "", **identity: Any) -> bytes:
        pages = [await self.call_ok("GET", f"/v1/export?{query}", **identity)]
        while cursor := pages[-1]["cursor"]:
            pages.append(await self.call_ok("GET", f"/v1/export?cursor={cursor}", **identity))
        return "".join(page["lines"] for page in pages).encode()

    async def revoke_session(self, session: str | None = None) -> None:
        await self.call_ok("POST", f"/v1/sessions/{session or (await self.list_sessions())[0]['id']}/revocation", {})

    async def lock(self, namespace: str = "", policy: str = "") -> None:
        await self.call_ok("POST", "/v1/lock", {"namespace": namespace, "policy": policy})

    async def unlock(self, namespace: str = "", policy: str = "") -> None:
        await self.call_ok("POST", "/v1/unlock", {"namespace": namespace, "policy": policy})


class ReviewProcess(ReviewApiClient):
    """An async context manager. A restart reuses the port and the token, and therefore the session."""

    link: ServiceEndpoint

    def __init__(self, state: Path, config: dict | None = None) -> None:
        state.mkdir(parents=True, exist_ok=True)
        self.state = state
        self.keys = RootKey(load_or_create_key(state / "review.key"))
        self._options = ["--state", str(state), "--token-file", str(state / "sidecar.token")]
        self._port = "0"
        if config is not None:
            (state / "review.yaml").write_text(yaml.safe_dump(config))
            self._options += ["--config", str(state / "review.yaml")]

    async def start(self) -> ReviewProcess:
        pipe = asyncio.subprocess.PIPE
        self.process = await asyncio.create_subprocess_exec(
            OUTGATE, "review", *self._options, "--port", self._port, stdin=pipe, stdout=pipe
        )
        self.link = msgspec.json.decode(await self.process.stdout.readline(), type=ServiceEndpoint)
        self.url = self.link.url
        self._port = self.url.rpartition(":")[2]
        return self

    async def stop(self) -> int:
        self.process.stdin.close()
        return await self.process.wait()

    async def kill(self) -> None:
        self.process.kill()
        await self.stop()

    def read_records(self) -> list[StoredRecord]:
        """Read and decrypt the stored records from the database file, ordered by session and sequence number."""
        with contextlib.closing(sqlite3.connect(self.state / "review.db")) as database:
            ranges = database.execute("SELECT first, frames FROM records ORDER BY session, last").fetchall()
        unsealer = Unsealer(AuditKeyring(self.keys, AuditConfig()).identities)
        return [
            StoredRecord(seq, time / 1e6, msgspec.json.decode(unsealer.unseal_event(keys, sealed), type=Event))
            for first, data in ranges
            for seq, (time, _, keys, sealed) in enumerate(map(frames.decode_frame, frames.split_frames(data)), first)
        ]

    __aenter__ = start

    async def __aexit__(self, *_: object) -> None:
        await self.stop()


async def run_outgate(*arguments: object) -> tuple[int, str, str]:
    """Run `outgate`, and return its exit status, stdout and stderr."""
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(OUTGATE, *map(str, arguments), stdout=pipe, stderr=pipe)
    out, err = await process.communicate()
    assert b"Traceback" not in err, err.decode()
    return process.returncode, out.decode(), err.decode()
