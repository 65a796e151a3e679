"""Exact behavior, from module docstrings.

A docstring may end with a line "Reference: AREA / TITLE" and Markdown. The specification of an edge case then sits in
the module that implements it, where whoever changes one sees the other.
"""

import ast
import re
from collections.abc import Iterator

from docs.generator.modules import parse_modules

AREAS = (
    "HTTP",
    "SSH and git",
    "PostgreSQL",
    "Presets",
    "Credentials",
    "Containment",
    "Approvals",
    "Records",
    "Pods",
    "Ceilings",
    "Commands",
)
_SECTION = re.compile(r"^Reference: ([^/\n]+) / ([^\n]+)\n\n(.*)", re.MULTILINE | re.DOTALL)


def generate_page() -> Iterator[str]:
    yield "# Exact behavior"
    yield "The edge cases that the guides leave out."
    sections: dict[str, dict[str, str]] = {area: {} for area in AREAS}
    for _, module in parse_modules():
        if match := _SECTION.search(ast.get_docstring(module) or ""):
            area, title, text = match.groups()
            sections[area][title] = text
    for area, texts in sections.items():
        yield f"## {area}"
        for title, text in texts.items():
            yield f"### {title}"
            yield text
