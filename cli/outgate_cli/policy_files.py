"""Policy file options, loading and error formatting for commands."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from outgate.escaping import escape_control_characters

if TYPE_CHECKING:
    from outgate.loader.ceilings import CeilingResult
    from outgate.loader.documents import LocatedFinding, PolicyDocument, PolicyFile
    from outgate.policy.policy import Policy
    from outgate.presets.shared import SharedPreset, SharedPresets

POLICY_FILE = click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path)

_CEILING_FILES = "outgate.ceilings"
_PRESETS = "outgate.presets"

_file_option = click.option(
    "-f", "--file", "policy_file", type=POLICY_FILE, required=True, metavar="POLICY", help="A file with an AgentPolicy."
)
_ceiling_files_option = click.option(
    "--ceiling",
    type=POLICY_FILE,
    multiple=True,
    expose_value=False,
    callback=lambda context, _, paths: context.meta.update({_CEILING_FILES: paths}),
    metavar="FILE",
    help="ClusterAgentPolicies to put the policy under, besides those in its own file.",
)
presets_option = click.option(
    "--presets",
    type=POLICY_FILE,
    multiple=True,
    expose_value=False,
    envvar="OUTGATE_PRESETS",
    callback=lambda context, _, paths: context.meta.update({_PRESETS: _load_preset_files(paths)}),
    metavar="FILE",
    help="ClusterAgentPresets that the policy may use, besides those in its own file. Default: $OUTGATE_PRESETS.",
)
name_option = click.option("--policy", "policy_name", metavar="NAME", help="Which policy, if the file holds several.")


def ceiling_option[Command: Callable[..., Any]](command: Command) -> Command:
    """Add `--ceiling` and `--presets`, the cluster's objects that a policy is compiled with."""
    return _ceiling_files_option(presets_option(command))


def _load_preset_files(paths: Iterable[Path]) -> SharedPresets:
    presets: dict[str, SharedPreset] = {}
    for path in paths:
        contents = read_policy_file(path)
        if contents.errors:
            raise click.ClickException(f"{path} is not valid.\n{format_findings(path, contents.errors)}")
        presets |= contents.presets
    return presets


def policy_option[Command: Callable[..., Any]](command: Command) -> Command:
    return _file_option(ceiling_option(command))


def add_context_presets(presets: SharedPresets) -> None:
    """Make `presets` available to each file that the command reads from now on."""
    meta = click.get_current_context().meta
    meta[_PRESETS] = {**meta.get(_PRESETS, {}), **presets}


def read_policy_file(path: Path | str, presets: SharedPresets | None = None) -> PolicyFile:
    """The file's policies may use `presets`, and those of `--presets`."""
    from outgate.loader.documents import load_policy_file
    from outgate.loader.yaml_parser import MAX_FILE_BYTES

    context = click.get_current_context(silent=True)
    presets = {**(context.meta.get(_PRESETS, {}) if context else {}), **(presets or {})}
    with click.open_file(path, "rb") as file:
        return load_policy_file(file.read(MAX_FILE_BYTES + 1), presets)


def add_option_ceilings(contents: PolicyFile) -> PolicyFile:
    """Add the ceilings from the command's `--ceiling` files. Raise `ClickException` if a file is invalid."""
    context = click.get_current_context(silent=True)
    for path in context.meta.get(_CEILING_FILES, ()) if context else ():
        ceiling_file = read_policy_file(path)
        if ceiling_file.errors or not ceiling_file.ceilings:
            raise click.ClickException(
                f"{path} holds no valid ClusterAgentPolicy.\n{format_findings(path, ceiling_file.errors)}".strip()
            )
        ceilings = {ceiling.name: ceiling for ceiling in (*contents.ceilings, *ceiling_file.ceilings)}
        contents = contents._replace(
            ceilings=list(ceilings.values()), other_objects=[*contents.other_objects, *ceiling_file.other_objects]
        )
    return contents


def evaluate_ceilings(document: PolicyDocument, contents: PolicyFile) -> CeilingResult:
    from outgate.loader.ceilings import apply_ceilings

    ceilings = contents.select_ceilings(document.namespace)
    return apply_ceilings(
        document.policy.spec, document.namespace or "default", ceilings, document.policy.preset_rule_names
    )


def format_findings(path: Path | str, findings: Iterable[LocatedFinding]) -> str:
    return "\n".join(
        escape_control_characters(f"{path}:{line}: {'error' if finding.error else 'warning'}: {finding}")
        for line, finding in findings
    )


def load_policies(path: Path | str) -> list[PolicyDocument]:
    """Load every policy in `path` and apply its ceilings. Raise `ClickException` if any is invalid."""
    from outgate.loader.documents import NO_POLICY

    contents = add_option_ceilings(read_policy_file(path))
    if contents.errors or not contents.documents:
        raise click.ClickException(
            f"{path} is not a valid policy.\n{format_findings(path, contents.errors or [NO_POLICY])}"
        )
    return [_apply_ceilings(path, document, contents) for document in contents.documents]


def _apply_ceilings(path: Path | str, document: PolicyDocument, contents: PolicyFile) -> PolicyDocument:
    from outgate.loader.compiler import compile_policy
    from outgate.policy.findings import PolicyError

    if not contents.ceilings:
        return document
    result = evaluate_ceilings(document, contents)
    for line, effect in document.locate_findings(result.effects):
        click.echo(escape_control_characters(f"{path}:{line}: note: {effect}"), err=True)
    try:
        return replace(
            document, policy=compile_policy(result.spec), ceilings=contents.select_ceilings(document.namespace)
        )
    except PolicyError as error:
        raise click.ClickException(
            escape_control_characters(f"{path} is not valid under its ceilings: {error}")
        ) from None


def load_policy(path: Path | str, name: str | None = None) -> PolicyDocument:
    """Load the only policy in `path`, or the one whose name or `namespace/name` is `name`."""
    documents = load_policies(path)
    matches = [
        document for document in documents if name in (None, document.name, f"{document.namespace}/{document.name}")
    ]
    if len(matches) != 1:
        names = ", ".join(
            f"{document.namespace}/{document.name}" if document.namespace else document.name for document in documents
        )
        problem = "holds several policies" if matches else f'has no policy "{name}"'
        raise click.ClickException(f"{path} {problem}; choose one of {names} with --policy")
    return matches[0]


def resolve_upstream_cas(path: Path | str, document: PolicyDocument) -> Policy:
    """Compile the policy with each `upstreamCA.configMap` resolved from a ConfigMap in the same file."""
    from outgate.loader.compiler import compile_policy
    from outgate.loader.documents import resolve_cas
    from outgate.policy.findings import PolicyError

    try:
        return compile_policy(resolve_cas(document.policy.spec, document.get_config_map))
    except PolicyError as error:
        findings = format_findings(path, document.locate_findings(error.findings))
        raise click.ClickException(f"With no cluster, ConfigMaps must be in the policy's file.\n{findings}") from None
