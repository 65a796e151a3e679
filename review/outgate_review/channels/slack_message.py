"""Renders a card as Slack blocks. Untrusted text goes only in elements that Slack never parses."""

import json
from itertools import accumulate
from typing import Any

from msgspec.structs import replace

from outgate_review.approvals import formatting
from outgate_review.channels.channel import Notification
from outgate_review.config import ReviewConfig
from outgate_review.schemas import ApprovalInfo, VoteType

Block = dict[str, Any]

COMMENT_BLOCK_ID = "comment"
MAX_MESSAGE_LENGTH = 10_000
"""Limit: Characters in a Slack card, as JSON. Beyond it, each text is shortened, and then the short form is sent."""
_SCALES = (1.0, 0.7, 0.5, 0.3, 0.15, 0.08)
_MAX_HEADER_LENGTH = 150
_MAX_TARGET_LENGTH = 1000
"""Limit: Characters of a card's target in Slack. Longer text is truncated, and approving asks for confirmation."""
_MAX_FIELD_LENGTH = 700
"""Limit: Characters of any other field of a card in Slack. Longer text is truncated."""
_MAX_SECTION_LENGTH = 2800
"""Limit: Characters in one section of a card in Slack. Further fields are omitted, with a note."""
_MAX_DETAILS_LENGTH = 1000
"""Limit: Characters of a card's details in Slack. Longer text is truncated, and approving asks for confirmation."""
_MAX_BODY_LENGTH = 2500
"""Limit: Characters of a card's body in Slack. Longer text is truncated, and approving asks for confirmation."""
_MAX_FLOOD_TARGETS = 5
_SMALL_GRANT_USES = 5


def build_message(
    notification: Notification, channel: str, config: ReviewConfig, *, is_short: bool = False
) -> tuple[str, list[Block]]:
    """Return the message's fallback text and its blocks. The short form has only the title, a link and the buttons."""
    is_card = notification.flood is None
    title = formatting.format_title(notification.approval, _MAX_HEADER_LENGTH) if is_card else notification.flood_title
    text = escape_mrkdwn(title)
    header = {"type": "header", "text": _build_plain_text(formatting.truncate_text(title, _MAX_HEADER_LENGTH))}
    if not is_card:
        return text, [header, *_build_flood(notification, channel, config)]
    for scale in () if is_short else _SCALES:
        blocks = [header, *_build_card(notification, channel, config, scale)]
        if len(json.dumps([text, blocks], ensure_ascii=False, separators=(",", ":"))) < MAX_MESSAGE_LENGTH:
            return text, blocks
    offer = formatting.format_grant_offer(notification.approval)[:_MAX_FIELD_LENGTH] if notification.is_pending else ""
    note = _build_line(_build_text(f"This card is too large for Slack. {offer}", italic=True))
    return text, [header, *_frame_card(notification, channel, config, [note], is_truncated=True)]


def escape_mrkdwn(text: str) -> str:
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _build_card(notification: Notification, channel: str, config: ReviewConfig, scale: float) -> list[Block]:
    """`scale` multiplies the limit of each text."""
    approval = notification.approval
    body, target_limit = formatting.format_body(approval), int(_MAX_TARGET_LENGTH * scale)
    body_limit = int(_MAX_BODY_LENGTH * scale)
    texts = [
        *((item.title, item.text, body_limit) for item in approval.evidence),
        ("Details", formatting.format_details(approval), int(_MAX_DETAILS_LENGTH * scale)),
        ("Body", body, body_limit),
    ]
    truncation_note = formatting.format_truncation_note(
        approval, len(body) <= body_limit, config.get_page_url(f"{notification.page_path}/body")
    )
    parts = [
        _build_line(_build_text(formatting.format_requester(approval))),
        _build_code(approval.target, target_limit),
    ]
    for section in formatting.build_sections(approval):
        parts += [
            _build_line(_build_text(section.title.upper(), bold=True)),
            *_build_fields(_limit_fields(section.facts, scale)),
        ]
    for label, text, limit in texts:
        parts += [_build_line(_build_text(label, bold=True)), _build_code(text, limit)] if text else []
    parts += [_build_line(_build_text(note, italic=True)) for note in (truncation_note, *approval.warnings) if note]
    is_truncated = len(approval.target) > target_limit or any(len(text) > limit for _, text, limit in texts)
    return _frame_card(notification, channel, config, parts, is_truncated=is_truncated or bool(truncation_note))


def _frame_card(
    notification: Notification, channel: str, config: ReviewConfig, parts: list[Block], *, is_truncated: bool
) -> list[Block]:
    """Add the link, the status and the buttons to `parts`."""
    approval = notification.approval
    link = _build_line(_build_link(config, notification.page_path, f"outgate approvals show {approval.id}"))
    status = formatting.truncate_text(formatting.format_status(approval), _MAX_FIELD_LENGTH)
    blocks = [_build_rich_text(*parts, link), _build_rich_text(_build_line(_build_text(status, bold=True)))]
    if approval.grant and approval.grant.is_usable:
        withdraw = _build_button(VoteType.WITHDRAW, "Withdraw the grant", channel, approval)
        blocks.append({"type": "actions", "elements": [withdraw]})
    if not notification.is_pending:
        return blocks
    approve = _build_button(VoteType.APPROVE, "Approve", channel, approval) | {"style": "primary"}
    if is_truncated:
        approve |= _build_confirmation(
            "Part of this is cut", "This message does not show all that will be sent.", "Approve"
        )
    deny = _build_button(VoteType.DENY, "Deny", channel, approval)
    field = {"type": "plain_text_input", "action_id": COMMENT_BLOCK_ID, "max_length": 1000}
    comment = {"type": "input", "block_id": COMMENT_BLOCK_ID, "optional": True, "element": field}
    stop = _build_stop_button("Deny and stop", channel, approval)
    buttons = {"type": "actions", "elements": [approve, *_build_grant_buttons(channel, approval), deny, stop]}
    return [*blocks, comment | {"label": _build_plain_text("Comment for the agent")}, buttons]


def _build_flood(notification: Notification, channel: str, config: ReviewConfig) -> list[Block]:
    pending, approval = notification.flood or [], notification.approval
    parts = _build_fields(formatting.build_workload_fields(approval.workload))
    parts += [_build_code(formatting.format_title(member, 200), 200) for member in pending[:_MAX_FLOOD_TARGETS]]
    parts.append(
        _build_line(_build_link(config, notification.page_path, f"outgate approvals list --session {approval.session}"))
    )
    stop = [
        {"type": "actions", "elements": [_build_stop_button("Deny all and stop", channel, member)]}
        for member in pending[:1]
    ]
    return [_build_rich_text(*parts), *stop]


def _build_grant_buttons(channel: str, approval: ApprovalInfo) -> list[Block]:
    """Each button's `action_id` is its number of uses."""
    if not (offer := approval.grant_offer):
        return []
    if offer.is_default:
        return [_build_button(VoteType.APPROVE, "Approve only this", channel, approval) | {"action_id": "0"}]
    confirmation = _build_confirmation("Allow more like this?", formatting.format_grant_offer(approval)[:300], "Allow")
    return [
        _build_button(VoteType.APPROVE, f"Approve, and {uses:,} more", channel, approval)
        | {"action_id": str(uses)}
        | confirmation
        for uses in sorted({min(_SMALL_GRANT_USES, offer.max_uses), offer.max_uses})
    ]


def _build_stop_button(label: str, channel: str, approval: ApprovalInfo) -> Block:
    consequence = "The agent, and later pods of its Job, can do nothing more."
    if approval.isolated_task:
        consequence = "This task can do nothing more, on any pod. Other tasks continue."
    warning = _build_confirmation(f"Stop the {approval.stop_target}?", consequence, "Stop")
    return _build_button(VoteType.STOP, label, channel, approval) | {"style": "danger"} | warning


def _build_button(vote_type: VoteType, label: str, channel: str, approval: ApprovalInfo) -> Block:
    return {
        "type": "button",
        "action_id": vote_type.value,
        "text": _build_plain_text(label),
        "value": f"{channel} {approval.id}",
    }


def _build_confirmation(title: str, text: str, confirm_label: str) -> Block:
    return {
        "confirm": {
            "title": _build_plain_text(title),
            "text": _build_plain_text(text),
            "confirm": _build_plain_text(confirm_label),
            "deny": _build_plain_text("Back"),
        }
    }


def _build_link(config: ReviewConfig, page: str, command: str) -> Block:
    link = config.get_page_url(page)
    return {"type": "link", "url": link, "text": "Open in Outgate"} if link else _build_text(command, code=True)


def _limit_fields(fields: list[formatting.CardField], scale: float) -> list[formatting.CardField]:
    field_limit, section_limit = int(_MAX_FIELD_LENGTH * scale), int(_MAX_SECTION_LENGTH * scale)
    fields = [replace(field, text=formatting.truncate_text(field.text, field_limit)) for field in fields]
    sizes = accumulate(len(field.text) for field in fields)
    included = [field for field, size in zip(fields, sizes, strict=True) if size <= section_limit]
    return included if included == fields else [*included, formatting.CardField("Cut", "The whole card has more.")]


def _build_fields(fields: list[formatting.CardField]) -> list[Block]:
    parts = []
    for field in fields:
        label = _build_text(f"{field.label}: ", bold=True)
        if field.quoted:
            parts += [_build_line(label), _build_code(field.text, _MAX_FIELD_LENGTH)]
        else:
            parts.append(_build_line(label, _build_text(formatting.truncate_text(field.text, _MAX_FIELD_LENGTH))))
    return parts


def _build_rich_text(*parts: Block) -> Block:
    return {"type": "rich_text", "elements": parts}


def _build_line(*elements: Block) -> Block:
    return {"type": "rich_text_section", "elements": elements}


def _build_code(text: str, limit: int) -> Block:
    return {"type": "rich_text_preformatted", "elements": [_build_text(formatting.truncate_text(text, limit) or " ")]}


def _build_text(text: str, **style: bool) -> Block:
    return {"type": "text", "text": text, **({"style": style} if style else {})}


def _build_plain_text(text: str) -> Block:
    return {"type": "plain_text", "text": text, "emoji": False}
