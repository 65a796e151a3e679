"""`outgate audit policy`: the versions of policies that records name."""

import re
from typing import Any

import click
import msgspec

from outgate.escaping import escape_control_characters
from outgate.wire.policies import SHORT_HASH_LENGTH, PolicyDocument
from outgate_cli.oncall.client import ReviewClient, add_client_options
from outgate_cli.tables import format_time, print_table
from outgate_review.schemas import PolicyVersion


@click.command("policy")
@click.argument("hash_prefix", required=False, metavar="[HASH]")
@click.option("-n", "--namespace", help="Default: all.")
@click.option("--ceilings", is_flag=True, help="Print its ceilings too, as they were then.")
@click.option("--effective", is_flag=True, help="Print what was enforced, with presets expanded and ceilings applied.")
@add_client_options
def print_policy(
    client: ReviewClient, hash_prefix: str | None, namespace: str | None, ceilings: bool, effective: bool
) -> None:
    """Print the policy that a record names by HASH, ready to apply. With no HASH, list the versions.

    \b
    outgate audit policy 3f9a1c0b7d2e | kubectl apply -f -
    """
    from outgate.loader.yaml_dialect import dump_documents

    if hash_prefix is not None and not re.fullmatch("[0-9a-f]{4,64}", hash_prefix):
        raise click.BadParameter("write 4 to 64 hexadecimal digits of a record's policy", param_hint="HASH")
    versions = client.get_pages(PolicyVersion, "stored", 2**31, "policies", namespace=namespace, prefix=hash_prefix)
    if hash_prefix is None:
        client.print_result(versions, _print_versions)
        return
    if len(versions) != 1:
        problem = "several policies match; write more digits, or give -n" if versions else "no policy matches"
        raise click.ClickException(f"{hash_prefix}: {problem}. `outgate audit policy` lists the versions")
    document = client.get(PolicyDocument, "policies", versions[0].namespace, versions[0].sha256)
    manifests = _build_manifests(document, versions[0].namespace, ceilings=ceilings, effective=effective)
    text = dump_documents(manifests, explicit_start=True, default_flow_style=None)
    if client.as_json:
        text = msgspec.json.encode({"apiVersion": "v1", "kind": "List", "items": manifests}).decode() + "\n"
    click.echo(text, nl=False)
    if document.source.ceilings and not ceilings:
        names = escape_control_characters(", ".join(document.source.ceilings))
        click.echo(f"It was under the ceilings {names}. --ceilings prints them.", err=True)


def _print_versions(versions: list[PolicyVersion]) -> None:
    rows = [
        (version.sha256[:SHORT_HASH_LENGTH], f"{version.namespace}/{version.policy}", format_time(version.stored))
        for version in versions
    ]
    print_table(("HASH", "POLICY", "FIRST SEEN"), rows)


def _build_manifests(document: PolicyDocument, namespace: str, *, ceilings: bool, effective: bool) -> list[Any]:
    from outgate.loader.documents import API_VERSION
    from outgate.model.ceiling import CEILING_KIND
    from outgate.model.spec import KIND
    from outgate_review.auth import LOCAL_NAMESPACE

    metadata = {"name": document.name} | ({} if namespace == LOCAL_NAMESPACE else {"namespace": namespace})
    spec = document.effective if effective or document.source.spec is None else document.source.spec
    objects = [(KIND, metadata, spec)]
    objects += [(CEILING_KIND, {"name": name}, spec) for name, spec in document.source.ceilings.items() if ceilings]
    return [
        {"apiVersion": API_VERSION, "kind": kind, "metadata": fields, "spec": spec} for kind, fields, spec in objects
    ]
