"""PagerDuty's Events API v2. It only alerts: the user answers on the page or with the CLI."""

from typing import Any

import aiohttp
from aiohttp import web

from outgate_review.approvals import formatting
from outgate_review.channels.channel import Notification, check_status
from outgate_review.config import PagerDutyConfig, read_secret
from outgate_review.context import ReviewContext
from outgate_review.errors import ErrorReason, RequestError

INTERVAL_SECONDS = 0.5
"""Limit: The interval between each replica's events to PagerDuty. Further notifications wait."""

_MAX_SUMMARY_LENGTH = 1024
# With every detail this long and every character escaped, an event is still under PagerDuty's 512 KB.
_MAX_DETAIL_LENGTH = 3000
"""Limit: Characters in each field of a PagerDuty alert. Longer text is truncated."""
_MAX_FIELD_LENGTH = 600
"""Limit: Characters in one line of a trace in a PagerDuty alert. Longer text is truncated."""


class PagerDutyChannel:
    max_concurrency = 1
    interval_seconds = INTERVAL_SECONDS

    def __init__(self, context: ReviewContext, settings: PagerDutyConfig, http: aiohttp.ClientSession) -> None:
        self._config = context.config
        self._settings = settings
        self._http = http
        read_secret(settings.routing_key_file)

    async def send(self, notification: Notification) -> str | None:
        action = "trigger" if notification.is_pending else "resolve"
        if action != notification.receipt:
            event = {
                "routing_key": read_secret(self._settings.routing_key_file),
                "dedup_key": f"outgate-{notification.approval.id}",
                "event_action": action,
                **(self._build_alert(notification) if notification.is_pending else {}),
            }
            async with self._http.post(self._settings.url, json=event, allow_redirects=False) as response:
                check_status(response.status, response.headers, permanent_status=400)
        return action

    async def receive(self, request: web.Request) -> web.Response:
        raise RequestError(ErrorReason.NOT_FOUND, "a PagerDuty channel does not accept decisions")

    def _build_alert(self, notification: Notification) -> dict[str, Any]:
        approval, link = notification.approval, self._config.get_page_url(notification.page_path)
        if notification.flood is None:
            summary, fields = formatting.format_title(approval), self._build_card_details(notification)
        else:
            summary = notification.flood_title
            fields = {field.label: field.text for field in formatting.build_workload_fields(approval.workload)}
            fields["Answer"] = link or f"outgate approvals list --session {approval.session}"
        return {
            "client": "Outgate",
            "links": [{"href": link, "text": "Review in Outgate"}] if link else [],
            "payload": {
                "summary": formatting.truncate_text(summary, _MAX_SUMMARY_LENGTH),
                "source": f"{approval.workload.namespace}/{approval.workload.pod}",
                "severity": self._settings.severity,
                "group": approval.workload.namespace,
                "component": approval.workload.policy,
                "custom_details": {
                    label: formatting.truncate_text(text, _MAX_DETAIL_LENGTH) for label, text in fields.items() if text
                },
            },
        }

    def _build_card_details(self, notification: Notification) -> dict[str, str]:
        approval = notification.approval
        body = formatting.format_body(approval)
        return {
            "Asked by": formatting.format_requester(approval),
            "Target": approval.target,
            "Evidence": "\n\n".join(f"{item.title}:\n{item.text}" for item in approval.evidence),
            **{section.title: _format_fields(section.facts) for section in formatting.build_sections(approval)},
            "Details": formatting.format_details(approval),
            "Body": body,
            "Body note": formatting.format_truncation_note(
                approval, len(body) <= _MAX_DETAIL_LENGTH, self._config.get_page_url(f"{notification.page_path}/body")
            ),
            "Warnings": " ".join(approval.warnings),
            "Standing": formatting.format_status(approval),
            "Answer": self._config.get_page_url(notification.page_path) or f"outgate approvals show {approval.id}",
        }


def _format_fields(fields: list[formatting.CardField]) -> str:
    """Prefix continuation lines, so that a value cannot imitate a field."""
    texts = [formatting.truncate_text(field.text, _MAX_FIELD_LENGTH).replace("\n", "\n| ") for field in fields]
    return "\n".join(f"{field.label}: {text}" for field, text in zip(fields, texts, strict=True))
