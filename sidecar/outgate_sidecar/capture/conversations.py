"""Derives a conversation from an inbound request, and starts or resumes its task."""

import hashlib
import json
import re
import uuid
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

import msgspec
from aiohttp import web

from outgate import events
from outgate.containment.jsonpath import FieldPath
from outgate.containment.shared_budgets import hash_principal
from outgate.containment.tasks import check_task_active
from outgate.model.inbound import ConversationSource, InboundHttp
from outgate.reasons import ActionRefusedError, Reason
from outgate.task import MAX_PRINCIPAL_LENGTH, MAX_SUMMARY_LENGTH, Task
from outgate_sidecar.links.task_cache import CONVERSATION_ENTRY_KIND, TaskCache
from outgate_sidecar.session.session import Session

MAX_ID_LENGTH = 256
"""Limit: Characters in a conversation's id. Beyond it, the inbound request gets `400`."""

_ID = re.compile(rf"[A-Za-z0-9_.:@=+|~-]{{1,{MAX_ID_LENGTH}}}")
_compile_path = lru_cache(maxsize=256)(FieldPath)


def build_task(listener: InboundHttp, claims: Mapping[str, Any], document: Any) -> Task:
    """Raise `ActionRefusedError` if a claim that `listener` names is missing or is not a short string or an integer."""

    def get_claim(name: str) -> str | int:
        value = claims.get(name)
        if not isinstance(value, str | int) or isinstance(value, bool) or not _is_short_text(str(value)):
            raise ActionRefusedError(Reason.TASK_INVALID, f'The caller\'s token has no usable claim "{name}".')
        return value

    if listener.principal_claim == "email" and claims.get("email_verified") in (False, "false"):
        raise ActionRefusedError(Reason.TASK_INVALID, "The caller's token has an email address that is not verified.")
    texts = _compile_path(listener.summary).find_guarded_values(document) if listener.summary and document else ()
    return Task(
        summary="\n".join(texts).encode(errors="replace").decode(),
        principal=str(get_claim(listener.principal_claim)),
        params={name: get_claim(claim) for name, claim in listener.params.items()},
    )


def _is_short_text(text: str) -> bool:
    return 0 < len(text) <= MAX_PRINCIPAL_LENGTH and text.isprintable()


def parse_document(body: bytes) -> Any:
    """Raise `ValueError` unless `body` is JSON. Servers disagree on a repeated key, and some ignore a key's case."""

    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len({key.casefold() for key, _ in pairs}) < len(pairs):
            raise ValueError("a key is repeated")
        return dict(pairs)

    return json.loads(body, object_pairs_hook=build_object)


def find_conversation_id(source: ConversationSource, request: web.BaseRequest, document: Any) -> str | None:
    """Return the normalized id, or None. Raise `ActionRefusedError` if the agent could read a different one."""
    ids = list(request.headers.getall(source.header, ())) if source.header else []
    if source.path:
        segments = [unquote(segment) for segment in request.raw_path.partition("?")[0].rstrip("/").split("/")[1:]]
        if any(segment in ("", ".", "..") or re.search(r"[/\\;]", segment) for segment in segments):
            raise ActionRefusedError(Reason.MALFORMED, "The path has an empty or dot segment, or an encoded separator.")
        *prefix, _ = source.path.lower().split("/")[1:]
        if all(expected in ("*", segment.lower()) for expected, segment in zip(prefix, segments, strict=False)):
            ids += segments[len(prefix) : len(prefix) + 1]
    if source.body and document is not None:
        ids += _compile_path(source.body).find_guarded_values(document)
    if len(normalized_ids := set(map(_normalize_id, ids))) > 1:
        raise ActionRefusedError(Reason.MALFORMED, "The request names two conversations.")
    return next(iter(normalized_ids), None)


def _normalize_id(text: str) -> str:
    """Map the encodings that an application may treat as one id, as a UUID or an integer, to one task."""
    if not _ID.fullmatch(text):
        raise ActionRefusedError(
            Reason.MALFORMED, f"A conversation's id is 1 to {MAX_ID_LENGTH} letters, digits or characters of _.:@=+|~-."
        )
    for parse in (uuid.UUID, int):
        with suppress(ValueError):
            return str(parse(text))
    return text.lower()


def append_summary(summary: str, text: str) -> str:
    """Keep the newest `MAX_SUMMARY_LENGTH` characters. A truncated word is dropped, as it would be a new value."""
    if f"\n{text}\n" in f"\n{summary}\n" or not text:
        return summary
    combined = f"{summary}\n{text}" if summary else text
    if len(combined) > MAX_SUMMARY_LENGTH:
        return re.sub(r"\A\S*\s?", "", combined[-MAX_SUMMARY_LENGTH - 1 :], count=1)
    return combined


class ConversationRegistry:
    def __init__(self, session: Session, cache: TaskCache, policy_name: str) -> None:
        self._session, self._cache, self._policy_name = session, cache, policy_name

    async def open_conversation(self, listener: InboundHttp, conversation_id: str, task: Task) -> str:
        """Return the task's id, once every pod has `task`. Raise `ActionRefusedError` if the caller cannot use it."""
        session = self._session
        name = msgspec.json.encode([session.state.workload, self._policy_name, conversation_id])
        task_id, owner = hashlib.sha256(name).hexdigest()[:32], hash_principal(f"{listener.issuer} {task.principal}")
        if await self._cache.load_task(task_id, owner=owner) != owner:
            raise ActionRefusedError(Reason.TASK_INVALID, "This conversation belongs to another principal.")
        previous = check_task_active(session.state.isolated[task_id]).conversation
        task = msgspec.structs.replace(task, summary=append_summary(previous.summary if previous else "", task.summary))
        if task != previous:
            session.apply_unrecorded(events.ConversationUpdated(task_id, task))
            session.task_entries.publish(task_id, CONVERSATION_ENTRY_KIND, b"", msgspec.json.encode(task))
            await self._cache.run_barrier(task_id, {})
        return task_id
