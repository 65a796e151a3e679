"""Tables for the terminal."""

from collections.abc import Sequence
from datetime import UTC, datetime

import click

from outgate.escaping import escape_control_characters


def format_time(unix_time: float) -> str:
    return f"{datetime.fromtimestamp(unix_time, UTC):%Y-%m-%d %H:%M:%S}"


def print_table(headers: Sequence[str], rows: Sequence[Sequence[str]], empty_message: str = "None.") -> None:
    if not rows:
        click.echo(empty_message)
        return
    cells = [[escape_control_characters(cell) for cell in row] for row in (headers, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo("  ".join(map(str.ljust, row, [*widths[:-1], 0], strict=False)).rstrip())
