"""In-process review replicas, with a fake auth provider instead of Kubernetes."""

import secrets
import ssl
from contextlib import AsyncExitStack, aclosing
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import asyncpg
import msgspec
import pytest
from aiohttp import web

from outgate.task import Task
from outgate_review import service
from outgate_review.auth import AuthenticatedPod, Permission
from outgate_review.config import ReviewConfig
from outgate_review.context import ReviewContext
from outgate_review.db.postgres import PostgresDatabase
from outgate_review.db.sqlite import SqliteDatabase
from outgate_review.errors import ErrorReason, RequestError
from outgate_review.keys import RootKey, generate_key
from outgate_review.schemas import User, Workload
from tests.support.review import ReviewApiClient
from tests.support.review_sidecar import FakeSidecar

IMAGE = "registry.example.test/agents/ci-fixer:1.4@sha256:" + "9f2c41d07be3a658" * 4

on_both_databases = pytest.mark.parametrize("database", ["sqlite", "postgres"], indirect=True)


class FakeAuthProvider:
    """A user in `teams` has permissions only in the listed namespaces. A user in `viewers` is read-only."""

    def __init__(self) -> None:
        self.pods: dict[str, AuthenticatedPod] = {}
        self.ended: set[str] = set()
        self.teams: dict[str, list[str]] = {}
        self.viewers: set[str] = set()

    def register_pod(self, pod: str, namespace: str, policy: str, job: str = "", uid: str = "") -> None:
        """The pod's name is also its token, and its session unless it has a `uid`."""
        owner = job and f"Job/{job}"
        workload = Workload(
            namespace=namespace, pod=pod, service_account=policy, policy=policy, owner=owner, images=(IMAGE,)
        )
        self.pods[pod] = AuthenticatedPod(uid or pod, job or uid or pod, workload)

    async def authenticate_pod(self, token: str) -> AuthenticatedPod:
        if token not in self.pods:
            raise RequestError(ErrorReason.UNAUTHENTICATED, "unknown token")
        return self.pods[token]

    async def authenticate_user(self, secret: str) -> User:
        raise RequestError(ErrorReason.UNAUTHENTICATED, "unknown secret")

    async def list_unconfined_pods(self) -> list:
        return []

    async def is_pod_terminated(self, session: str, workload: Workload) -> bool:
        return session in self.ended

    async def has_permission(self, user: User, permission: Permission, namespace: str) -> bool:
        in_scope = namespace in self.teams.get(user.name, [namespace])
        return in_scope and (permission.value[0] == "get" or user.name not in self.viewers)


class ReviewReplica(ReviewApiClient):
    def __init__(self, install: ReviewInstallation) -> None:
        self._install = install
        self.keys = install.keys
        self.stack = AsyncExitStack()

    async def start(self, config: ReviewConfig, port: int, tls: ssl.SSLContext | None) -> None:
        enter, location = self.stack.enter_async_context, self._install.database
        self.database = await enter(
            aclosing(SqliteDatabase(location) if isinstance(location, Path) else PostgresDatabase(lambda: location))
        )
        self.context = ReviewContext(config, self.database, self.keys, self._install.auth)
        await self.context.open_database()
        running = await enter(service.run_service(self.context))
        runner = await enter(service.run_app(running.create_app(sidecars=True)))
        await web.TCPSite(runner, "127.0.0.1", port, ssl_context=tls).start()
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{runner.addresses[0][1]}"

    async def stop(self) -> None:
        await self.stack.aclose()

    async def connect_sidecar(self, namespace="agents", policy="ci-fixer", *, pod="", job="", task: Task | None = None):
        """A sidecar of the same `pod` is the same session."""
        pod = pod or f"{policy}-{secrets.token_hex(3)}"
        self._install.auth.register_pod(pod, namespace, policy, job)
        sidecar = await FakeSidecar().connect(self.url, pod, policy, task)
        self.stack.push_async_callback(sidecar.close)
        return sidecar

    async def submit_rejected_vote(self, id: str, decision: str = "approve", **identity: Any) -> str:
        status, problem = await self.call_api(
            "POST", f"/v1/approvals/{id}/decisions", {"decision": decision}, **identity
        )
        assert status == problem["status"] >= 400
        return problem["reason"]

    async def list_refusals(self) -> list[tuple[str, str]]:
        """Return (user, reason) for each refused request in the history, oldest first."""
        return [
            (entry["by"], entry["refused"]) for entry in await self.call_ok("GET", "/v1/history") if entry["refused"]
        ][::-1]


class ReviewInstallation(AsyncExitStack):
    """One database and one key, for any number of replicas."""

    def __init__(self, database: Path | str) -> None:
        super().__init__()
        self.database = database
        self.keys = RootKey(generate_key())
        self.auth = FakeAuthProvider()

    async def start_replica(self, port: int = 0, tls: ssl.SSLContext | None = None, **config: Any) -> ReviewReplica:
        replica = ReviewReplica(self)
        self.push_async_callback(replica.stop)
        await replica.start(msgspec.convert(config, ReviewConfig), port, tls)
        return replica


async def create_database(postgres: str) -> str:
    name = f"review_{secrets.token_hex(4)}"
    connection = await asyncpg.connect(postgres)
    await connection.execute(f"CREATE DATABASE {name}")
    await connection.close()
    return urlsplit(postgres)._replace(path=f"/{name}").geturl()
