from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from outgate_cli.policy_directories import FILE_OR_DIRECTORY, merge_policy_files, read_policy_tree
from outgate_cli.policy_files import (
    add_option_ceilings,
    ceiling_option,
    evaluate_ceilings,
    format_findings,
)

if TYPE_CHECKING:
    from outgate.loader.documents import PolicyDocument, PolicyFile


@click.command()
@click.argument("files", nargs=-1, required=True, type=FILE_OR_DIRECTORY, metavar="FILE...")
@click.option("--expand", is_flag=True, help="Print each policy with its presets expanded into ordinary rules.")
@click.option("--strict", is_flag=True, help="Exit 1 on a warning too.")
@ceiling_option
def command(files: tuple[Path, ...], expand: bool, strict: bool) -> None:
    """Validate policies, ceilings and presets, and report rules that never match or let a known attack through.

    Exits 1 on an error. A FILE may hold several documents, and - is standard input. A directory stands for
    the policies below it, each under the ceilings and with the presets there.
    """
    from outgate.loader.documents import NO_POLICY
    from outgate.loader.lint import lint_policy
    from outgate_cli.drill.probes import find_holes

    failed = False
    for path, contents, with_ceilings in _read_files(files):
        findings = list(contents.errors) if _has_objects(contents) else [NO_POLICY]
        documents = []
        for document in contents.documents:
            effects = evaluate_ceilings(document, with_ceilings).effects
            findings += document.locate_findings(
                [*lint_policy(document.policy), *find_holes(document.policy), *effects]
            )
            if not any(effect.error for effect in effects):
                documents.append(document)
        failed |= any(strict or finding.error for _, finding in findings)
        if findings:
            click.echo(format_findings(path, sorted(findings, key=lambda located: located.line)), err=expand)
        for ceiling in contents.ceilings:
            click.echo(f'{path}: ceiling "{ceiling.name}" is valid', err=expand)
        for name in contents.presets:
            click.echo(f'{path}: preset "{name}" is valid', err=expand)
        for document in documents:
            count = len(document.policy.rules_by_name)
            click.echo(f'{path}: policy "{document.name}" is valid, with {count} rule{"s" * (count != 1)}', err=expand)
            if expand:
                click.echo(_format_expanded(document), nl=False)
    if failed:
        raise SystemExit(1)


def _has_objects(contents: PolicyFile) -> bool:
    return bool(contents.errors or contents.documents or contents.ceilings or contents.presets)


def _read_files(paths: tuple[Path, ...]) -> Iterator[tuple[Path, PolicyFile, PolicyFile]]:
    """Yield each file, its contents, and contents that have all the ceilings that apply to it."""
    for path in paths:
        files = read_policy_tree(path)
        with_ceilings = add_option_ceilings(merge_policy_files(files.values()))
        if path.is_dir():
            files = {file: contents for file, contents in files.items() if _has_objects(contents)}
        if not files:
            raise click.ClickException(f"{path} holds no policy; add a file with kind: AgentPolicy")
        yield from ((file, contents, with_ceilings) for file, contents in files.items())


def _format_expanded(document: PolicyDocument) -> str:
    import msgspec

    from outgate.loader.yaml_dialect import dump_documents

    spec = msgspec.json.decode(msgspec.json.encode(document.policy.spec))
    manifest = {**document.yaml_document.value, "spec": spec}
    return dump_documents([manifest], explicit_start=True, default_flow_style=None)
