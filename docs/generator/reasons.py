"""Every reason, from the members of `Reason` and their docstrings."""

import ast
import inspect
from collections.abc import Iterator

from docs.generator.markdown import find_attribute_docstrings, format_table
from outgate.reasons import Reason


def generate_page() -> Iterator[str]:
    yield "# Reasons"
    yield (
        "Every decision has a reason. It appears in a refusal's `Outgate-Reason` header and body, in records, in "
        "metrics and in `outgate explain`. [What the agent sees](../agents.md) shows each client's form of a refusal."
    )
    (definition,) = ast.parse(inspect.getsource(Reason)).body
    assert isinstance(definition, ast.ClassDef)
    meanings = dict(find_attribute_docstrings(definition.body))
    rows = [(f"`{reason}`", str(reason.status), meanings[reason.name]) for reason in Reason]
    yield format_table(("Reason", "Status", "Meaning"), rows)
