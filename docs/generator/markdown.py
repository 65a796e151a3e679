"""Markdown tables, and the docstrings that follow assignments."""

import ast
import itertools
from collections.abc import Iterable, Iterator, Sequence


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [_format_row(header), "|" + "---|" * len(header), *map(_format_row, rows)]
    return "\n".join(lines)


def _format_row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in cells) + " |"


def find_attribute_docstrings(body: Sequence[ast.stmt]) -> Iterator[tuple[str, str]]:
    """Yield the name and docstring of each assignment in `body` that is followed by a string literal."""
    for pair in itertools.pairwise(body):
        match pair:
            case (
                ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)),
                ast.Expr(value=ast.Constant(value=str(docstring))),
            ):
                yield name, " ".join(docstring.split())
