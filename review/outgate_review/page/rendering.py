"""Template rendering. Every value is escaped, and no template marks one as safe."""

import re
import time
from typing import Any

import jinja2
import msgspec
from aiohttp import web
from markupsafe import Markup, escape

from outgate.escaping import escape_control_characters
from outgate.events import Held, Intent
from outgate.model.prices import format_microdollars
from outgate.model_usage import sum_totals
from outgate.records.entries import RecordEntry
from outgate.records.formatting import format_entry
from outgate_review.api.operations import UserOperations
from outgate_review.api.routes import PagingQuery
from outgate_review.approvals import formatting, sanitization
from outgate_review.approvals.formatting import CardField, CardSection
from outgate_review.approvals.submission import MAX_EVIDENCE_LENGTH
from outgate_review.auth import Permission
from outgate_review.page.differences import ROW_TITLE_LENGTH
from outgate_review.page.fields import parse_values
from outgate_review.page.folding import fold_json, fold_text, indent_json
from outgate_review.schemas import PAGE_SIZE, ApprovalInfo

REFRESH_HEADER = "Outgate-Refresh"

_ESCAPED_CHARACTER = re.compile(r"&lt;U\+[0-9A-F]{4,6}&gt;")


def _highlight_escapes(text: str) -> Markup:
    """Escape `text` for HTML, and highlight its escaped control characters."""
    return Markup(_ESCAPED_CHARACTER.sub(r"<mark>\g<0></mark>", str(escape(text))))


def _format_title(approval: ApprovalInfo, max_length: int = 500) -> Markup:
    """Return a card's first line. Line breaks are normal in SQL, so they get a symbol instead of a warning."""
    title = formatting.format_title(approval, max_length)
    return _highlight_escapes(title.replace("<U+000A>", " ↵ ") if approval.protocol == "postgres" else title)


def build_trace_sections(entry: RecordEntry) -> list[CardSection]:
    """Return a record's influence and authority sections. Only held actions and intents with a trace have them."""
    event = entry.decode_event() if "trace" in entry.event else None
    if not isinstance(event, Intent | Held) or not event.trace:
        return []
    trace = sanitization.sanitize_trace(event.trace)
    authority = {"Session": entry.session, "Rule": event.rule, "Task token": event.task}
    if isinstance(event, Intent):
        authority["Policy"] = f"generation {event.generation}"
        authority["Approved by"] = ", ".join(event.approvers) or "Nobody was asked."
    return [
        CardSection("Influence", formatting.build_trace_fields(trace) or [CardField("Label", "None")]),
        CardSection(
            "Authority",
            [CardField(label, sanitization.sanitize_text(text)) for label, text in authority.items() if text],
        ),
    ]


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("outgate_review.page"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals.update(
    formatting=formatting,
    build_trace_sections=build_trace_sections,
    format_entry=format_entry,
    now=time.time,
    format_microdollars=format_microdollars,
    sum_totals=sum_totals,
    max_evidence_length=MAX_EVIDENCE_LENGTH,
    fold_json=fold_json,
    fold_text=fold_text,
    indent_json=indent_json,
    row_title_length=ROW_TITLE_LENGTH,
)
_templates.filters.update(
    format_title=_format_title,
    highlight_escapes=_highlight_escapes,
    escape_control_characters=escape_control_characters,
    truncate_text=formatting.truncate_text,
)


def render_template(template: str, status: int = 200, **values: Any) -> web.Response:
    text = _templates.get_template(f"{template}.html").render(values)
    return web.Response(text=text, status=status, content_type="text/html")


class PageRequest(msgspec.Struct):
    """A request of a logged-in user. `fields` is its form, if it has one."""

    request: web.Request
    operations: UserOperations
    csrf_token: str
    fields: dict[str, str]

    @property
    def id(self) -> str:
        return self.request.match_info["id"]

    @property
    def query(self) -> dict[str, str]:
        """The query, without the empty values that a form submits for unused fields."""
        return {name: value for name, value in self.request.query.items() if value}

    @property
    def before(self) -> float:
        return self.parse_query(PagingQuery).before

    @property
    def is_refresh(self) -> bool:
        return REFRESH_HEADER in self.request.headers

    def parse_query[T](self, model: type[T]) -> T:
        return parse_values(self.query, model)

    def parse_form[T](self, model: type[T], **overrides: object) -> T:
        return parse_values({**self.fields, **overrides}, model)

    async def can_read_records(self) -> bool:
        return await self.operations.get_permitted_namespaces(Permission.READ_RECORDS) != []

    async def render(self, template: str, status: int = 200, **values: Any) -> web.Response:
        shared = {
            "pending_count": await self.operations.count_pending(),
            "locks": await self.operations.list_locks(),
            "page_size": PAGE_SIZE,
        }
        return render_template(
            template, status, user=self.operations.caller.user, csrf_token=self.csrf_token, **shared, **values
        )
