import json
from pathlib import Path

import click

from outgate.escaping import escape_control_characters
from outgate_cli.policy_files import POLICY_FILE, load_policy, name_option, presets_option


@click.command(short_help="Print the least Vault policy and role that a policy needs.")
@click.argument("file", type=POLICY_FILE, required=False)
@click.option("-f", "--file", "policy_file", type=POLICY_FILE, metavar="POLICY", help="The same as FILE.")
@name_option
@presets_option
@click.option("-n", "--namespace", help="The policy's Kubernetes namespace, if the file names none.")
@click.option(
    "--format",
    "output_format",
    type=click.Choice(["sh", "hcl", "json"]),
    default="sh",
    show_default=True,
    help="Commands for the vault CLI, the Vault policy alone, or everything as JSON.",
)
@click.option(
    "--setup-auth",
    "vault_location",
    type=click.Choice(["in-cluster", "external"]),
    help="Also set up Kubernetes auth, for a Vault that runs in kubectl's cluster or outside it.",
)
def command(
    file: Path | None,
    policy_file: Path | None,
    policy_name: str | None,
    namespace: str | None,
    output_format: str,
    vault_location: str | None,
) -> None:
    """Print the least Vault policy and role that an AgentPolicy needs.

    Read the output, then apply it with: outgate vault-policy -f POLICY | sh
    """
    from outgate.loader.vault_auth_setup import format_auth_setup
    from outgate.loader.vault_policy import compute_minimal_access

    path = file or policy_file
    if path is None or (file and policy_file):
        raise click.UsageError("Name one policy file, with -f POLICY.")
    if vault_location and output_format != "sh":
        raise click.UsageError("--setup-auth prints commands, so it needs --format sh.")
    document = load_policy(path, policy_name)
    try:
        if namespace and document.namespace not in (None, namespace):
            raise ValueError(f'metadata.namespace: the policy is in "{document.namespace}"; leave out --namespace')
        if not (namespace := document.namespace or namespace):
            raise ValueError("metadata.namespace: the role must be bound to a namespace; add it, or give --namespace")
        access = compute_minimal_access(document.policy.spec, namespace)
        if output_format == "hcl" and len(access.policies) > 1:
            raise ValueError("the secrets need a policy in each of several Vault namespaces; use --format sh or json")
    except ValueError as error:
        raise click.ClickException(escape_control_characters(f"{path}: {error}")) from None

    if output_format == "json":
        policies = [
            {"namespace": vault_namespace, "name": access.name, "policy": hcl}
            for vault_namespace, hcl in access.policies.items()
        ]
        role = {"namespace": access.login.namespace or "", "path": access.role_path, "data": access.role}
        click.echo(json.dumps({"policies": policies, "role": role}, indent=2))
    elif vault_location:
        auth_setup = format_auth_setup(access.login, is_external=vault_location == "external")
        click.echo(access.format_script(auth_setup), nl=False)
    else:
        click.echo(access.format_script() if output_format == "sh" else "".join(access.policies.values()), nl=False)
