"""Runs a push's inspection in a thread, and makes its fetches on the event loop.

Each fetch is an action of its own, decided and recorded as the start of a push. So it needs no `fetch: true`, uses the
rule's credential, and is not made if the policy would hold it. The agent never sees the response.
"""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from time import monotonic
from typing import Any, Self

from msgspec.structs import replace

from outgate.action import Action
from outgate.containment.vouched_values import get_vouched_entries
from outgate.decide import decide
from outgate.git.evidence import render_evidence
from outgate.git.inspection import PushInspection
from outgate.git.packs import ObjectStore, ReadAt
from outgate.git.parts import GitPart
from outgate.git.push import RefUpdate
from outgate.git.remote import Remote
from outgate.git.report import InspectionError
from outgate.model.base import Effect
from outgate.policy.decision import Decision
from outgate.protocols.http.action import HttpAction
from outgate.protocols.ssh.action import SshAction
from outgate.reasons import ActionRefusedError
from outgate.token_formats import TOKEN_PREFIXES
from outgate_sidecar.git.spool import PackSpool
from outgate_sidecar.masking.literal_search import LiteralSearch
from outgate_sidecar.session.session import Session

INSPECTION_TIMEOUT_SECONDS = 300.0
"""Limit: Reading one git push, with its fetches. Beyond it, the push is held. Two are read at once."""

_executor = ThreadPoolExecutor(max_workers=2, thread_name_prefix="git")

# Sends git-upload-pack a request, or None for its advertisement, and writes the response to the spool.
type UploadPack = Callable[[bytes | None, PackSpool], Coroutine[Any, Any, None]]


class PushInspector:
    """Use it in a `with` block, whose end stops the thread and deletes what was fetched."""

    def __init__(
        self, session: Session, action: HttpAction | SshAction, decision: Decision, upload_pack: UploadPack
    ) -> None:
        parts = [part for part in decision.parts if isinstance(part, GitPart)]
        self._updates = [part.update for part in parts if part.update and not part.update.deletes]
        self._repository = f"{action.destination.host} {parts[0].repo}"
        self._session, self._action, self._upload_pack = session, action, upload_pack
        self._state = decision.token_state or session.state
        self._loop = asyncio.get_running_loop()
        self._deadline = monotonic() + INSPECTION_TIMEOUT_SECONDS
        self._spools: list[PackSpool] = []
        self._tasks: set[asyncio.Task[Any] | None] = set()
        store = ObjectStore(len(self._updates[0].new), self._check_deadline)
        remote = Remote(self._request, self._create_spool, store)
        self._inspection = PushInspection(self._updates, store, remote, LiteralSearch(TOKEN_PREFIXES).find_present)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._deadline = 0
        for task in filter(None, self._tasks):
            task.cancel()
        for spool in self._spools:
            spool.close()

    async def read_pack(self, read_at: ReadAt, offset: int) -> int | None:
        """Return the offset of the pack's end, or None if it is unreadable. `read_at` is called from a thread."""
        return await self._loop.run_in_executor(_executor, self._inspection.read_pack, read_at, offset)

    async def attach_report(self) -> None:
        """Set the action's `push_report`, with evidence for the card if the push will be held."""
        own_refs = {update.ref for update in self._updates if self._is_own_tip(update.ref, update.old)}
        report = await self._loop.run_in_executor(
            _executor, self._inspection.create_report, lambda update: update.ref in own_refs
        )
        self._action.push_report = report
        if not report.error:
            self._record_own_tips(own_refs)
        if decide(self._session.policy, self._session.state, self._action, monotonic()).effect is Effect.APPROVE:
            with suppress(InspectionError, ActionRefusedError):
                evidence = await self._loop.run_in_executor(_executor, render_evidence, self._inspection)
                self._action.push_report = replace(report, evidence=evidence)

    def call_from_thread[Result](self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        async def run_tracked() -> Result:
            self._tasks.add(task := asyncio.current_task())
            try:
                async with asyncio.timeout(self._deadline - monotonic()):
                    return await coroutine
            finally:
                self._tasks.discard(task)

        try:
            return asyncio.run_coroutine_threadsafe(run_tracked(), self._loop).result(INSPECTION_TIMEOUT_SECONDS)
        except TimeoutError, CancelledError:
            raise _create_timeout_error() from None

    def _format_tip(self, ref: str, commit_id: str) -> str:
        """Return the vouched value that marks `commit_id` as this task's own tip of `ref`."""
        return f"\0git {self._repository} {ref} {commit_id}"

    def _is_own_tip(self, ref: str, commit_id: str) -> bool:
        return bool(get_vouched_entries(self._format_tip(ref, commit_id), self._state))

    def _record_own_tips(self, own_refs: set[str]) -> None:
        """A ref stays the task's own until anyone else pushes to it. Its old commit is checked with the server."""
        branches = self._inspection.remote.branches

        def is_own(update: RefUpdate) -> bool:
            return update.ref not in branches or (
                update.ref in own_refs and branches[update.ref] == update.old.encode()
            )

        tips = [self._format_tip(update.ref, update.new) for update in self._updates if is_own(update)]
        self._session.response_history.add_vouched_values(self._state.scope, tips, "a push", "commit")

    def _check_deadline(self) -> None:
        if monotonic() > self._deadline:
            raise _create_timeout_error()

    def _create_spool(self) -> PackSpool:
        self._check_deadline()
        self._spools.append(spool := PackSpool(self._session.journal.directory.parent))
        return spool

    def _request(self, request: bytes | None) -> ReadAt:
        spool = self._create_spool()
        try:
            self.call_from_thread(self._upload_pack(request, spool))
        except ActionRefusedError as refusal:
            raise InspectionError(f"fetching what it builds on failed with {refusal.reason}") from None
        return spool.read_at


def check_fetch_allowed(session: Session, action: Action) -> None:
    """Raise `ActionRefusedError` if `action` would be held. The push is then held too, and one card is enough."""
    decision = decide(session.policy, session.state, action, monotonic())
    if decision.effect is not Effect.ALLOW:
        raise decision.to_error()


def _create_timeout_error() -> InspectionError:
    return InspectionError(f"that took over {INSPECTION_TIMEOUT_SECONDS:.0f} s")


def create_size_error(spooled_bytes: int) -> InspectionError:
    """The remainder of such a push stays with the agent, whose upload is paused until a person decides."""
    return InspectionError(f"it is larger than {round(spooled_bytes / 2**20)} MiB")
