"""The table of limits, from module constants whose docstring is "Limit: SUBJECT. WHAT HAPPENS BEYOND IT."

A constant whose name ends in `_BYTES` or `_SECONDS` is shown in that unit.
"""

import importlib
from collections import defaultdict
from collections.abc import Iterator

from docs.generator.markdown import find_attribute_docstrings, format_table
from docs.generator.modules import parse_modules

PREFIX = "Limit: "
# The section of a module is that of the longest entry that its name starts with.
SECTIONS = {
    "outgate": "Policies, tasks and cards",
    "outgate.protocols": "Inspecting requests and commands",
    "outgate.git": "Git",
    "outgate.containment": "Containment",
    "outgate_sidecar": "Sidecar",
    "outgate_sidecar.http": "HTTP",
    "outgate_sidecar.ssh": "SSH",
    "outgate_sidecar.credentials": "Credentials",
    "outgate.records": "Records",
    "outgate.event_builders": "Records",
    "outgate_sidecar.session": "Records",
    "outgate_review.audit": "Records",
    "outgate_operator": "Operator",
    "outgate_review": "Review",
    "outgate_review.channels": "Channels",
    "outgate_cli": "Commands",
    "outgate.authoring": "Commands",
}
_BYTE_UNITS = {"GiB": 2**30, "MiB": 2**20, "KiB": 2**10, "bytes": 1}
_TIME_UNITS = {"days": 86400, "hours": 3600, "min": 60, "s": 1, "ms": 0.001}


def format_value(name: str, value: float) -> str:
    """Use the largest unit that divides `value` at least twice. Sizes also use a unit that they equal."""
    units = _BYTE_UNITS if name.endswith("_BYTES") else _TIME_UNITS if name.endswith("_SECONDS") else {}
    for unit, size in units.items():
        count = round(value / size, 6)
        if count.is_integer() and count >= (2 if unit in ("days", "hours", "min") else 1):
            return f"{count:,.0f} {unit}"
    return f"{value:,}"


def find_limits() -> Iterator[tuple[str, str, str]]:
    """Yield the module name, formatted value and description of each limit."""
    for module_name, module in parse_modules():
        for name, docstring in find_attribute_docstrings(module.body):
            if docstring.startswith(PREFIX):
                value = getattr(importlib.import_module(module_name), name)
                yield module_name, format_value(name, value), docstring.removeprefix(PREFIX)


def generate_page() -> Iterator[str]:
    yield "# Limits"
    yield (
        "Every size, depth, rate and queue that Outgate bounds. A limit is fixed unless its row names a setting, and "
        "the sidecar's limits hold for each pod."
    )
    rows = defaultdict(list)
    for module_name, value, description in find_limits():
        prefix = max((name for name in SECTIONS if f"{module_name}.".startswith(f"{name}.")), key=len)
        subject, _, consequence = description.partition(". ")
        rows[SECTIONS[prefix]].append((subject.removesuffix("."), value, consequence))
    for section in filter(rows.__contains__, dict.fromkeys(SECTIONS.values())):
        yield f"## {section}"
        yield format_table(("What", "Limit", "Notes"), rows[section])
