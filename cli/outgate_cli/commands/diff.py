from pathlib import Path

import click

from outgate_cli.policy_directories import FILE_OR_DIRECTORY
from outgate_cli.policy_files import ceiling_option


@click.command()
@click.argument("old", type=FILE_OR_DIRECTORY)
@click.argument("new", type=FILE_OR_DIRECTORY)
@click.option("--markdown", is_flag=True, help="Print Markdown that fits a pull request's comment.")
@click.option("--json", "as_json", is_flag=True, help="Print each policy's changes as JSON.")
@ceiling_option
def command(old: Path, new: Path, markdown: bool, as_json: bool) -> None:
    """Show what NEW permits that OLD does not, and the reverse, each with an example action. Nothing is sent.

    OLD and NEW are files or directories, and - is standard input. Exits 1 if something is widened or it cannot tell,
    and 2 if either is not valid.

    \b
    git show main:policy.yaml | outgate diff - policy.yaml
    """
    import msgspec

    from outgate_cli.diff import output
    from outgate_cli.diff.trees import compare_trees

    comparisons = compare_trees(old, new)
    if as_json:
        click.echo(msgspec.json.encode(comparisons))
    else:
        click.echo(output.format_markdown(comparisons) if markdown else output.format_text(comparisons))
    if any(change.kind != "narrowed" for comparison in comparisons for change in comparison.changes):
        raise SystemExit(1)
