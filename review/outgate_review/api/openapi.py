"""Generates the OpenAPI document from the API's routes."""

import re
from typing import Any

import msgspec

from outgate import __version__
from outgate_review.api.routes import OPERATIONS, ApiOperation
from outgate_review.auth import TICKET_HEADER
from outgate_review.channels.webhook import CardEvent, FloodEvent, VoteEvent
from outgate_review.schemas import ApprovalInfo, ProblemDetails

_SIGNATURE_HEADERS = [
    {"name": f"webhook-{name}", "in": "header", "required": True, "schema": {"type": "string"}}
    for name in ("id", "timestamp", "signature")
]

# By class name. Generated clients take their type names from the published ones, so those never change.
_PUBLISHED_NAMES = {
    "HistoryEntry": "outgate_review.views.Entry",
    "RecordEntry": "outgate.records.entries.Entry",
    "ApprovalInfo": "Approval",
    "ApprovalStatus": "Status",
    "Attribution": "Order",
    "BodyExcerpt": "Excerpt",
    "CardEvent": "Announcement",
    "CardField": "Fact",
    "CardPayload": "Announced",
    "CardSection": "Section",
    "CommentRequest": "Remark",
    "ExecutionStatus": "Fate",
    "FloodEvent": "Flood",
    "FloodPayload": "Flooded",
    "LabelSource": "Origin",
    "LockRequest": "Locking",
    "LockScope": "Scope",
    "LoginProof": "Proof",
    "ProblemDetails": "Problem",
    "SearchQuery": "Query",
    "SearchResult": "Found",
    "SessionInfo": "Session",
    "StoreDetail": "Store",
    "StoreReviewRequest": "Reviewing",
    "TaskTokenRequest": "Dispatch",
    "TaskTokenResponse": "Token",
    "TicketResponse": "Ticket",
    "UnreviewedWrite": "Write",
    "ValueProvenance": "Influence",
    "VoteEvent": "SignedDecision",
    "VotePayload": "Vouched",
    "VoteRequest": "Decision",
    "VoteType": "Verdict",
}


def build_openapi_document() -> dict[str, Any]:
    schema_types = [ProblemDetails, VoteEvent, CardEvent, FloodEvent, ApprovalInfo]
    schema_types += [
        schema_type
        for api_operation in OPERATIONS
        for role, schema_type in api_operation.types.items()
        if role in ("query", "body", "return")
    ]
    references, components = msgspec.json.schema_components(schema_types, ref_template="#/components/schemas/{name}")
    schemas = dict(zip(schema_types, references, strict=True))

    def describe_content(schema_type: Any) -> dict[str, Any]:
        return (
            {"application/octet-stream": {}}
            if schema_type is bytes
            else {"application/json": {"schema": schemas[schema_type]}}
        )

    def describe_request(schema_type: Any) -> dict[str, Any]:
        return {"requestBody": {"required": True, "content": describe_content(schema_type)}}

    def describe_responses(schema_type: Any) -> dict[str, Any]:
        refusal = {
            "description": "A refusal",
            "content": {"application/problem+json": {"schema": schemas[ProblemDetails]}},
        }
        return {
            "responses": {"200": {"description": "Done", "content": describe_content(schema_type)}, "default": refusal}
        }

    def describe_operation(api_operation: ApiOperation) -> dict[str, Any]:
        query = (
            components[api_operation.types["query"].__name__]["properties"] if "query" in api_operation.types else {}
        )
        return {
            "operationId": api_operation.operation_id,
            "summary": api_operation.handler.__doc__,
            "security": [{"ticket": []}] if "operations" in api_operation.types else [],
            "parameters": [_describe_path_parameter(name) for name in re.findall(r"{(\w+)}", api_operation.path)]
            + [{"name": name, "in": "query", "schema": schema} for name, schema in query.items()],
            **(describe_request(api_operation.types["body"]) if "body" in api_operation.types else {}),
            **describe_responses(api_operation.types["return"]),
        }

    paths: dict[str, dict[str, Any]] = {}
    for api_operation in OPERATIONS:
        paths.setdefault(api_operation.path, {})[api_operation.method.lower()] = describe_operation(api_operation)
    paths["/v1/channels/{name}"] = {
        "post": {
            "operationId": "send_signed_decision",
            "summary": "Answer a card through a webhook channel, signed as Standard Webhooks says.",
            "parameters": [_describe_path_parameter("name"), *_SIGNATURE_HEADERS],
            **describe_request(VoteEvent),
            **describe_responses(ApprovalInfo),
        }
    }
    webhook = {"parameters": _SIGNATURE_HEADERS, "responses": {"2XX": {"description": "Taken"}}}
    document = {
        "openapi": "3.1.0",
        "info": {"title": "Outgate review", "version": __version__},
        "paths": paths,
        "webhooks": {
            "approval": {"post": webhook | describe_request(CardEvent)},
            "flood": {"post": webhook | describe_request(FloodEvent)},
        },
        "components": {
            "schemas": components,
            "securitySchemes": {"ticket": {"type": "apiKey", "in": "header", "name": TICKET_HEADER}},
        },
    }
    return _rename_schemas(document)


def _rename_schemas(document: dict[str, Any]) -> dict[str, Any]:
    """Replace class names with published names, in the keys and titles of schemas and in references to them."""
    pattern = r'(?<=")\w+(?=":\{"title")|(?<="title":")\w+|(?<=/schemas/)\w+'
    text = re.sub(
        pattern, lambda match: _PUBLISHED_NAMES.get(match[0], match[0]), msgspec.json.encode(document).decode()
    )
    return msgspec.json.decode(text, type=dict[str, Any])


def _describe_path_parameter(name: str) -> dict[str, Any]:
    return {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
