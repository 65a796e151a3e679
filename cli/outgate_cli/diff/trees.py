"""Pairs the policies of two files or directories, and compares each pair under its ceilings."""

from contextlib import suppress
from pathlib import Path
from typing import Literal

import click
import msgspec

from outgate.authoring.diff.changes import Change, compare_policies
from outgate.escaping import escape_control_characters
from outgate.loader.compiler import compile_policy
from outgate.loader.documents import PolicyDocument, PolicyFile, resolve_cas
from outgate.model.ceiling import LabelSelector
from outgate.model.spec import Spec
from outgate.policy.findings import PolicyError
from outgate.policy.policy import Policy
from outgate_cli.policy_directories import merge_policy_files, read_policy_tree
from outgate_cli.policy_files import add_option_ceilings, evaluate_ceilings, format_findings


class PolicyComparison(msgspec.Struct):
    policy: str
    status: Literal["added", "removed", "changed", "unchanged"]
    changes: list[Change]


class InputError(click.ClickException):
    """Exits 2, because 1 means a widening."""

    exit_code = 2


class _PolicyTree:
    def __init__(self, path: Path) -> None:
        try:
            files = read_policy_tree(path)
            self.contents = add_option_ceilings(merge_policy_files(files.values()))
        except (click.ClickException, OSError) as error:
            raise InputError(str(error)) from None
        if errors := [format_findings(file, contents.errors) for file, contents in files.items() if contents.errors]:
            raise InputError("\n".join([f"{path} is not valid.", *errors]))
        self.documents: dict[str, PolicyDocument] = {}
        for document in self.contents.documents:
            name = f"{document.namespace}/{document.name}" if document.namespace else document.name
            if self.documents.setdefault(name, document) is not document:
                raise InputError(f'{path} has the policy "{name}" twice; compare one subdirectory or file at a time')

    def get_policies(self, name: str) -> tuple[Policy, Policy]:
        """Return the policy under the ceilings that are known to select it, and under all that may."""
        if (document := self.documents.get(name)) is None:
            return (policy := compile_policy(Spec())), policy
        contents = self.contents
        is_namespace_known = document.namespace and any(
            resource.get("kind") == "Namespace" and resource.get("metadata", {}).get("name") == document.namespace
            for resource in contents.other_objects
        )
        known_ceilings = [
            ceiling
            for ceiling in contents.ceilings
            if is_namespace_known or ceiling.spec.namespace_selector == LabelSelector()
        ]
        policy = _compile_effective_policy(document, contents._replace(ceilings=known_ceilings))
        return policy, policy if known_ceilings == contents.ceilings else _compile_effective_policy(document, contents)


def _compile_effective_policy(document: PolicyDocument, contents: PolicyFile) -> Policy:
    spec = evaluate_ceilings(document, contents).spec if contents.ceilings else document.policy.spec
    with suppress(PolicyError):  # A ConfigMap that is not in the file is compared by its name.
        spec = resolve_cas(spec, document.get_config_map)
    try:
        return document.policy if spec == document.policy.spec else compile_policy(spec)
    except PolicyError as error:
        raise InputError(
            escape_control_characters(f"{document.name} is not valid under its ceilings: {error}")
        ) from None


def compare_trees(old_path: Path, new_path: Path) -> list[PolicyComparison]:
    old, new = _PolicyTree(old_path), _PolicyTree(new_path)
    if not old.documents and not new.documents:
        raise InputError(f"neither {old_path} nor {new_path} holds a policy")
    pairs = [(name, name) for name in sorted(old.documents | new.documents)]
    renames = []
    if len(old.documents) == len(new.documents) == 1 and not (old_path.is_dir() or new_path.is_dir()):
        pairs = [(*old.documents, *new.documents)]  # type: ignore[list-item]
        (old_document,), (new_document,) = old.documents.values(), new.documents.values()
        if old_document.namespace != new_document.namespace:
            renames = [Change("unknown", f"namespace: was {old_document.namespace}, now {new_document.namespace}")]
    comparisons = []
    for old_name, new_name in pairs:
        old_policies, new_policies = old.get_policies(old_name), new.get_policies(new_name)
        changes = compare_policies(old_policies[0], new_policies[0]) + renames
        if old_policies[0] is not old_policies[1] or new_policies[0] is not new_policies[1]:
            changes += [
                change for change in compare_policies(old_policies[1], new_policies[1]) if change not in changes
            ]
        comparison = PolicyComparison(new_name, "changed" if changes else "unchanged", changes)
        if old_name not in old.documents:
            comparison.status = "added"
        elif new_name not in new.documents:
            comparison.status = "removed"
            comparison.changes = [change for change in changes if change.kind == "narrowed" and change.rules]
            if accounts := old_policies[0].spec.service_accounts:
                summary = (
                    f"{', '.join(accounts)} may now run pods without the sidecar, unless another policy lists them"
                )
                comparison.changes.insert(0, Change("unknown", summary))
        comparisons.append(comparison)
    return comparisons
