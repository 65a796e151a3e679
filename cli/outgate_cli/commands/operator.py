import os
from pathlib import Path

import click


@click.command()
@click.option(
    "--config",
    "config_file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    required=True,
    help="The settings that the chart writes.",
)
@click.option(
    "--account",
    type=click.Path(file_okay=False, path_type=Path),
    default="/var/run/secrets/kubernetes.io/serviceaccount",
    help="Where the service account's token and ca.crt are.",
)
def command(config_file: Path, account: Path) -> None:
    """Admit pods and policies, and push policies to sidecars. The chart runs this."""
    import uvloop

    from outgate.loader.yaml_parser import YamlError, parse_config
    from outgate_operator.config import OperatorConfig
    from outgate_operator.server import run_operator

    try:
        config = parse_config(config_file.read_bytes(), OperatorConfig)
    except YamlError as error:
        raise click.ClickException(f"{config_file}:{error.line}: {error}") from None
    if not {"KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT"} <= os.environ.keys():
        raise click.ClickException(
            "the operator must run in a pod (KUBERNETES_SERVICE_HOST is unset); install the chart"
        )
    uvloop.run(run_operator(config, account))
