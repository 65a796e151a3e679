"""Fuzz targets for what names a task: baggage, MCP's `_meta`, and an inbound request."""

import json
from contextlib import suppress
from types import SimpleNamespace

from multidict import CIMultiDict

from outgate.model.inbound import ConversationSource
from outgate.reasons import ActionRefusedError
from outgate.task import MAX_SUMMARY_LENGTH
from outgate_sidecar.capture import conversations, inbound_http
from outgate_sidecar.capture.inbound_http import PRINCIPAL_HEADER
from outgate_sidecar.http import task_binding
from outgate_sidecar.session.task_handles import parse_trace_id
from tests.fuzz.registry import decode_text, register_target, split_fields

CALLER_TOKEN = "caller.token.value"
SOURCE = ConversationSource(header="x-conversation", path="/threads/{id}", body="$.conversation")


@register_target("a=b, outgate.task=h-1;p=1,c=d", " outgate.task = %68-1 ,outgate.task=h-2,,")
def baggage_header(data: bytes) -> None:
    """What is forwarded names no task, and splitting it again changes nothing."""
    remainder = task_binding.split_baggage(data.decode("latin-1"))[1]
    assert task_binding.split_baggage(remainder) == ([], remainder)


@register_target(
    '{"jsonrpc":"2.0","method":"tools/call","params":{"_meta":{"baggage":"outgate.task=h-1,a=b"}}}',
    '[{"jsonrpc":"2.0","params":{"arguments":{"baggage":"x"},"_meta":{"b\\u0061ggage" : "outgate.task=h-\\u0031"}}}]',
)
def meta_baggage(data: bytes) -> None:
    """No message that is forwarded names a task."""
    baggages = {task_binding._get_meta_baggage(message) for message in task_binding._parse_messages(data)}
    if baggages := {baggage for baggage in baggages if task_binding.split_baggage(baggage)[0]}:
        with suppress(ActionRefusedError):
            forwarded = task_binding._remove_meta_references(data, baggages)
            json.loads(forwarded)
            for message in task_binding._parse_messages(forwarded):
                assert not task_binding.split_baggage(task_binding._get_meta_baggage(message))[0]


@register_target(
    '/threads/7/runs\nx-conversation: 007\n{"conversation": 7}',
    f"/chat\nbaggage: outgate.task=x,a=b|Outgate_Task: y|cookie: {CALLER_TOKEN}|traceparent: 00-1-1-01\n{{}}",
)
def inbound_request(data: bytes) -> None:
    """A conversation's id is canonical, and the agent gets nothing that only the sidecar may set."""
    path, header_text, body = split_fields(data, 3)
    headers = CIMultiDict(field.partition(": ")[::2] for field in decode_text(header_text).split("|"))
    request = SimpleNamespace(raw_path=decode_text(path), headers=headers)
    agent_headers = inbound_http._build_agent_headers(request, CALLER_TOKEN, "ann")
    assert [name for name in agent_headers if name.lower().startswith(("outgate-", "outgate_"))] == [PRINCIPAL_HEADER]
    assert not task_binding.split_baggage(agent_headers.get("baggage", ""))[0]
    assert parse_trace_id(agent_headers["traceparent"])
    assert not any(CALLER_TOKEN in value for value in agent_headers.values())
    document = None
    with suppress(ValueError, RecursionError):
        document = conversations.parse_document(body)
    with suppress(ActionRefusedError):
        if (conversation_id := conversations.find_conversation_id(SOURCE, request, document)) is not None:
            assert conversations._normalize_id(conversation_id) == conversation_id


@register_target("Write to a@example.test\nand to b@example.test")
def conversation_summary(data: bytes) -> None:
    """Truncation never makes a word that the user did not write."""
    first, second = map(decode_text, split_fields(data, 2))
    first = f"{first} " * (MAX_SUMMARY_LENGTH // (len(first) + 1))
    summary = conversations.append_summary(first, second)
    assert len(summary) <= MAX_SUMMARY_LENGTH
    assert set(summary.split()) <= {*first.split(), *second.split()}
