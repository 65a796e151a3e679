"""Kinds of values: those that a policy names with `as`, and the destinations that are evident from their form."""

import re

from outgate.containment.token_match import get_number_variants, is_in_task, is_token_in
from outgate.task import Task

# Longer than any address, so that a pattern's cost is bounded for a list of them.
_MAX_DISPLAY_NAME_LENGTH = 256
_KIND_SUFFIX = re.compile(r" as ([A-Za-z][\w-]{0,62})\Z", re.ASCII)
_FORMS = {
    "url": re.compile(r"(?:[a-z][a-z0-9+.-]{1,31}:[/\\]{2}|https?:|mailto:|tel:|//(?=\w)|www\.)\S++", re.IGNORECASE),
    "email": re.compile(r'(?:"[^"]*+"|[^\s@<>,;"]++)@(?:(?:[\w-]++\.(?=\w))++[^\W\d][\w-]*+\.?|\[[\w.:]++\])'),
    "account": re.compile(r"[A-Z]{2}\d\d(?: ?[A-Z0-9]){11,30}|[a-z]{2}\d\d[a-z]{0,4}\d{10,26}|0x[0-9a-fA-F]{40}"),
    "phone": re.compile(r"\+\d(?:[ ()-]{0,2}\d){7,14}"),
}
_MAILBOX = re.compile(rf'(?:"[^"]*+"|[^<>",;]{{0,{_MAX_DISPLAY_NAME_LENGTH}}}+)\s*+<([^<>]++)>')
_CURRENCY_SIGNS = "$\u20ac\u00a3\u00a5"
_CURRENCY_WORDS = ("USD", "EUR", "GBP", "CHF", "JPY", "CAD", "AUD", "dollars", "euros", "pounds", *_CURRENCY_SIGNS)


def split_kind(text: str) -> tuple[str, str]:
    """Split `SELECTOR as KIND`. The kind is empty if `text` has none."""
    suffix = _KIND_SUFFIX.search(text)
    return (text[: suffix.start()], suffix[1]) if suffix else (text, "")


def get_evident_kind(value: str) -> str:
    """Return `url`, `email`, `account` or `phone` if all of `value` has that form, or else an empty string."""
    return next((kind for kind, form in _FORMS.items() if form.fullmatch(value)), "")


def extract_destinations(value: str) -> list[str]:
    """Return the destinations in `value` if it is one, or a list of them. Prose that mentions one has none."""
    value = value.strip()
    if get_evident_kind(value):
        return [value]
    items = [item for item in re.split(r"[\s,;]+", _unwrap_mailboxes(value)) if item]
    return items if all(map(get_evident_kind, items)) else []


def _unwrap_mailboxes(value: str) -> str:
    """Replace each `Name <address>` in a list with its address."""
    if "<" not in value:
        return value
    items = re.findall(r'(?:"[^"]*+"|[^,;"])++', value)
    return ",".join(mailbox[1] if (mailbox := _MAILBOX.fullmatch(item.strip())) else item for item in items)


def is_in_task_as(value: str, kind: str, task: Task) -> bool:
    """Whether the task states `value` as `kind`: in the parameter of that name, or in prose that shows the kind."""
    if not kind or kind == get_evident_kind(value):
        return is_in_task(value, task)
    variants = get_number_variants(value)
    parameter = task.params.get(kind, task.principal if kind == "principal" else "")
    if any(is_token_in(variant, str(parameter)) for variant in variants):
        return True
    phrases = [f"{word} {variant}" for word in (kind, kind.capitalize()) for variant in variants]
    if kind == "amount":
        phrases += [variant for variant in variants if variant[0] in _CURRENCY_SIGNS]
        phrases += [f"{variant} {word}" for variant in variants for word in _CURRENCY_WORDS]
        phrases += [f"{word} {variant}" for variant in variants for word in _CURRENCY_WORDS if word.isupper()]
    elif kind == "issue":
        phrases.append(f"#{value}")
    return any(is_token_in(phrase, task.summary) for phrase in phrases)
