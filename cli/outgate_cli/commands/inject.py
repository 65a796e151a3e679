from pathlib import Path
from typing import Literal

import click

from outgate.escaping import escape_control_characters
from outgate_cli.policy_files import POLICY_FILE, load_policies, policy_option


@click.command()
@policy_option
@click.option("--namespace-default", metavar="NAME", help="Act as if the namespace had the label for this policy.")
@click.option("--image", metavar="IMAGE", help="Outgate's image, as the chart was given it.")
@click.option("--capture", type=click.Choice(["init", "node"]), default="init", help="As the chart was given it.")
@click.argument("manifest", type=POLICY_FILE)
def command(
    policy_file: Path,
    namespace_default: str | None,
    image: str | None,
    capture: Literal["init", "node"],
    manifest: Path,
) -> None:
    """Print MANIFEST as admission would leave it, or exit 1 with the refusal.

    The output uses the chart's default settings. In a cluster, admission uses the installed settings.
    """
    import msgspec

    from outgate.loader.yaml_dialect import dump_documents
    from outgate.loader.yaml_parser import MAX_FILE_BYTES, YamlError, parse_yaml
    from outgate_operator.config import InstallConfig
    from outgate_operator.pods.manifests import inject_manifests
    from outgate_operator.pods.pod_spec import AdmissionError

    policies = load_policies(policy_file)
    try:
        with click.open_file(manifest, "rb") as file:
            documents = parse_yaml(file.read(MAX_FILE_BYTES + 1))
        # The JSON round trip copies objects that YAML anchors share, so that mutating one leaves the others.
        objects = msgspec.json.decode(msgspec.json.encode([document.value for document in documents]))
        warnings = inject_manifests(
            objects, policies, InstallConfig(image=image or InstallConfig().image, capture=capture), namespace_default
        )
    except YamlError as error:
        raise click.ClickException(escape_control_characters(f"{manifest}:{error.line}: {error}")) from None
    except AdmissionError as error:
        raise click.ClickException(escape_control_characters(str(error), keep="\n")) from None
    for warning in warnings:
        click.echo(escape_control_characters(f"Warning: {warning}"), err=True)
    click.echo(dump_documents(objects), nl=False)
