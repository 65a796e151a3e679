"""Constructs the sidecar's components and runs their background tasks."""

import asyncio
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

from outgate import __version__, events
from outgate.containment.budgets import create_budget_counters
from outgate.containment.compiler import SENSITIVE
from outgate.model.base import Class
from outgate.pod import SidecarSettings
from outgate.policy.rules import UNTRUSTED
from outgate.reasons import ActionRefusedError, Reason
from outgate.secret import Secret
from outgate.trace import LabelSource
from outgate_sidecar.credentials.backend import SecretBackend
from outgate_sidecar.credentials.grant_cache import GrantCache
from outgate_sidecar.dispatcher import ProtocolDispatcher
from outgate_sidecar.event_loop import supervise_task
from outgate_sidecar.frontend import FrontendServices
from outgate_sidecar.gate.action_context import ContextServices
from outgate_sidecar.gate.approval_waiter import ApprovalWaiter
from outgate_sidecar.gate.gate import Gate
from outgate_sidecar.gate.model_budgets import ModelBudgets
from outgate_sidecar.gate.model_meter import ModelMeters
from outgate_sidecar.gate.task_prerequisites import TaskPrerequisites
from outgate_sidecar.http.deferred import DeferredRequestQueue
from outgate_sidecar.http.draft_receiver import DraftReceiver
from outgate_sidecar.http.exchange import HttpServices
from outgate_sidecar.http.frontend import HttpFrontend
from outgate_sidecar.http.pool import ConnectionPool
from outgate_sidecar.http.quotas import BufferQuotas
from outgate_sidecar.http.subrequest import run_subrequest
from outgate_sidecar.http.token_client import call_token_endpoint
from outgate_sidecar.internal.router import InternalRouter
from outgate_sidecar.links.drafts import DraftClient
from outgate_sidecar.links.feed import PolicyFeedLink
from outgate_sidecar.links.review import ReviewHandlers, ReviewLink
from outgate_sidecar.links.shared_budgets import SharedBudgetClient
from outgate_sidecar.links.shared_state import SharedStateClient
from outgate_sidecar.links.shutdown import flush_records
from outgate_sidecar.links.task_cache import TaskCache
from outgate_sidecar.links.task_link import TaskLink
from outgate_sidecar.listener import Listener
from outgate_sidecar.masking.registry import SecretRegistry
from outgate_sidecar.net.api_server import read_api_server_ca, write_account_directories
from outgate_sidecar.net.ca import CertificateAuthority
from outgate_sidecar.net.dialer import Dialer
from outgate_sidecar.net.tls import UpstreamTlsContexts
from outgate_sidecar.net.trust_files import write_trust_files
from outgate_sidecar.session.session import Session
from outgate_sidecar.telemetry.metrics import Metrics

MAINTENANCE_INTERVAL_SECONDS = 0.5

# These halts are permanent, so the session's Vault leases are revoked.
_TERMINAL_REASONS = (Reason.REVOKED, Reason.TASK_EXPIRED)


class Sidecar:
    """`resolve` maps hosts to static addresses, for local mode.

    Records that review has not stored when the sidecar stops go to a file in `unstored_directory`, or else to stderr.
    """

    def __init__(
        self,
        settings: SidecarSettings,
        source: SecretBackend,
        resolve: Mapping[str, str] | None = None,
        unstored_directory: Path | None = None,
    ) -> None:
        self._unstored_directory = unstored_directory
        self.settings = settings
        directory = Path(settings.state_dir)
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        ca = CertificateAuthority(directory / "ca.pem")
        write_trust_files(Path(settings.trust_dir), ca.certificate, directory / "ssh_host_key", settings.upstream_ca)
        tokens_dir = Path(settings.review.token_file).parent
        write_account_directories(Path(settings.trust_dir), tokens_dir)

        self.session = session = Session(directory, settings.task)
        self.metrics = Metrics(settings.policy)
        self.masks = SecretRegistry(self.metrics.count_masked)
        self.review = ReviewLink(session, directory / "sealing-keys")
        add_document = self.review.policy_uploads.add_document
        self.feed = PolicyFeedLink(session, settings.policy, self._set_proxy_login, add_document)
        reserved_urls = [link.url for link in (settings.review, settings.feed, settings.vault) if link]
        self.dialer = Dialer(session, reserved_urls, settings.upstream_proxy, settings.no_proxy, resolve)
        self.dialer.install_ca = settings.upstream_ca
        self._pool = ConnectionPool(self.dialer, UpstreamTlsContexts(), partial(read_api_server_ca, tokens_dir))
        self._grant_cache = GrantCache(source, self.masks, partial(call_token_endpoint, self._pool), self._on_sealed)
        self._shared_state = SharedStateClient(session, self.review, self.masks)
        self._task_link = TaskLink(self.review)
        self.task_cache = TaskCache(session, self._task_link)
        self._shared_budgets = SharedBudgetClient(self._task_link, self.review)
        drafts = DraftClient(self._task_link)
        self._approval_waiter = ApprovalWaiter(
            directory / "cards", session, self.review, drafts, self._shared_state, self.masks, self.metrics
        )
        model_budgets = ModelBudgets(session, self._shared_state, self._shared_budgets)
        self._model_meters = ModelMeters(session, model_budgets, self.metrics, self.masks)
        services = ContextServices(
            session, self._shared_state, self._shared_budgets, self.masks, self.metrics, self._model_meters
        )
        self.gate = Gate(
            services,
            self.review,
            self._approval_waiter,
            self._grant_cache,
            TaskPrerequisites(services, self.task_cache, self._shared_budgets),
        )

        # Exchanges call the deferred queue and the internal router, which both run exchanges of their own.
        self.http_services = HttpServices(
            self.gate,
            self._pool,
            self.masks,
            BufferQuotas(directory / "bodies"),
            serve_internal=lambda request: self._internal_router.handle_request(request),
            defer_request=lambda *request: self._deferred_queue.handle_request(*request),
        )
        self._deferred_queue: DeferredRequestQueue = DeferredRequestQueue(
            directory / "drafts",
            session,
            self.http_services.quotas,
            drafts,
            partial(run_subrequest, self.http_services),
        )
        frontend_services = FrontendServices(self.gate, self.dialer, self.masks, self._grant_cache)
        self._dispatcher = ProtocolDispatcher(
            frontend_services, HttpFrontend(self.http_services, ca), directory / "ssh_host_key"
        )
        self._internal_router: InternalRouter = InternalRouter(
            self.http_services, self._deferred_queue, self._dispatcher
        )
        self.listener = Listener(self.gate, self._dispatcher)

        self._configured: tuple[object, str] | None = None
        session.watchers.append(self._configure_credentials)
        self._add_gauges()

    @asynccontextmanager
    async def run(self) -> AsyncIterator[None]:
        """Run the background tasks. On exit, abort open actions, close the journal and deliver its last records."""
        settings, session = self.settings, self.session
        now = session.get_time()
        session.record_event(events.Opened(settings.policy, __version__, events.RECORD_VERSION, now, settings.task))
        if settings.untrusted_by:
            session.add_labels({UNTRUSTED: LabelSource(settings.untrusted_by, time=now)})
        draft_receiver = DraftReceiver(session, self._approval_waiter, self._deferred_queue, self.http_services.quotas)
        handlers = ReviewHandlers(
            self._approval_waiter.handle_answer,
            self._handle_link_up,
            self._shared_state.handle_message,
            self._task_link.handle_message,
            on_draft=draft_receiver.add_assignment,
        )
        workers: list[Callable[[], Awaitable[None]]] = [
            self._grant_cache.run,
            self._run_maintenance,
            self.task_cache.run,
            self._shared_budgets.run,
            draft_receiver.run,
        ]
        if settings.feed:
            workers.append(partial(self.feed.run, settings.feed))
        self._deferred_queue.resume()
        review_task = asyncio.create_task(
            supervise_task(partial(self.review.run, settings.review, settings.policy, handlers))
        )
        tasks = [asyncio.create_task(supervise_task(worker)) for worker in workers]
        try:
            yield
        finally:
            # Only the review link outlives the closing record: the other tasks could add a record after it.
            for task in tasks:
                task.cancel()
            try:
                await self._close()
            finally:
                review_task.cancel()
                await asyncio.wait([review_task, *tasks])
                session.state_file.close()

    async def wait_for_leases(self, timeout_seconds: float | None = None) -> bool:
        """Wait for the first lease from both the operator and review. Return False after `timeout_seconds`."""
        session = self.session
        return await session.changed.wait_until(
            lambda: session.state.policy_lease and session.state.session_lease, timeout_seconds
        )

    def serve_as_proxy(self) -> int:
        """Listen on loopback as an explicit HTTP proxy for any client, and return the port."""
        return self._listen_on_loopback(self.listener.accept_proxied)

    def serve_command(self, password: Secret | None) -> int:
        """Listen as the proxy of a local command, as `Listener.accept_from_command` describes. Return the port."""
        is_free = self.dialer.is_free_loopback
        return self._listen_on_loopback(partial(self.listener.accept_from_command, password=password, is_free=is_free))

    def _listen_on_loopback(self, accept: Callable[[socket.socket], None]) -> int:
        server_socket = socket.create_server(("127.0.0.1", 0), backlog=1024)
        port: int = server_socket.getsockname()[1]
        self.dialer.forbid_url(f"http://127.0.0.1:{port}")
        accept(server_socket)
        return port

    async def _close(self) -> None:
        self._deferred_queue.close()
        await self.listener.close()
        for context in list(self.gate.open_actions):
            context.stop(ActionRefusedError(Reason.LEASE_LAPSED, "The sidecar is stopping."))
        await self._dispatcher.close()
        self._pool.close_idle(close_all=True)
        self._model_meters.close()
        await self._close_shared_tasks()
        self._shared_state.report_usage()
        self.session.record_with_retry(events.Closed())
        flush = flush_records(self.session.journal, self.review, self.settings.grace_seconds, self._unstored_directory)
        await asyncio.gather(self._grant_cache.close(), flush)

    async def _close_shared_tasks(self) -> None:
        with suppress(TimeoutError, ActionRefusedError):
            async with asyncio.timeout(self.settings.grace_seconds / 4 if self.review.is_up else 0):
                await self._shared_budgets.send_usage()
                await self.task_cache.wait_until_synchronized()
        self.task_cache.close()

    def _handle_link_up(self) -> None:
        self._shared_state.handle_link_up()
        self.task_cache.invalidate_all()

    def _set_proxy_login(self, login: Secret) -> None:
        self.masks.add("(upstream proxy)", login)
        self.dialer.set_proxy_login(login)

    async def _run_maintenance(self) -> None:
        while True:
            await asyncio.sleep(MAINTENANCE_INTERVAL_SECONDS)
            self.session.advance_time()
            if (halt_decision := self.session.get_halt_decision()) and halt_decision.reason in _TERMINAL_REASONS:
                await self._grant_cache.close()
            self._shared_state.report_usage()
            self._approval_waiter.expire_approvals()
            self._pool.close_idle()

    def _configure_credentials(self) -> None:
        session = self.session
        if session.id and self._configured != (session.policy, session.id):
            self._configured = session.policy, session.id
            self._grant_cache.configure(session.policy.spec, session.id)

    def _on_sealed(self) -> None:
        self.gate.abort_credentialed_actions(ActionRefusedError(Reason.CREDENTIAL_UNAVAILABLE, "Vault was sealed."))

    def _add_gauges(self) -> None:
        session, add_gauge = self.session, self.metrics.add_gauge

        def count_pending_approvals() -> int:
            return sum(approval.status is events.ApprovalStatus.PENDING for approval in session.state.approvals)

        self.metrics.get_loaded = lambda: session.loaded
        add_gauge("policy_generation", lambda: session.generation)
        add_gauge("halted", lambda: bool(session.get_halt_decision()))
        add_gauge("policy_lease_seconds", lambda: session.state.policy_lease - time.monotonic())
        add_gauge("review_up", lambda: self.review.is_up)
        add_gauge("unstored_records", lambda: session.journal.seq - self.review.stored_seq)
        add_gauge("pending_approvals", count_pending_approvals)
        add_gauge("untrusted", lambda: UNTRUSTED in session.state.origins)
        add_gauge("sensitive", lambda: SENSITIVE in session.state.origins)
        add_gauge("budget_used_ratio", partial(_get_budget_used_ratio, session))
        add_gauge("model_budget_used_ratio", lambda: self._model_meters.budgets.used_ratio)
        add_gauge("open_actions", lambda: len(self.gate.open_actions))
        add_gauge("open_connections", lambda: len(self.listener.connections))


def _get_budget_used_ratio(session: Session) -> float:
    budget = session.policy.spec.budget
    counters = (
        [counter for class_ in Class for counter in create_budget_counters(budget, class_, "", "")] if budget else []
    )
    return max(
        (
            1 - counter.get_remaining(session.state, session.get_time()) / counter.limit
            for counter in counters
            if counter.limit and not counter.unit
        ),
        default=0.0,
    )
