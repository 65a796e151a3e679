import os
from pathlib import Path

import click


@click.command(hidden=True)
@click.option("--name", envvar="NODE_NAME", required=True, show_envvar=True, help="This node's name.")
def command(name: str) -> None:
    """Load the capture rules for the agent pods of this node. The chart runs this, with capture: node."""
    import uvloop

    from outgate_operator.api import SERVICE_ACCOUNT_DIR
    from outgate_operator.config import OperatorPorts
    from outgate_operator.node import run_node_agent
    from outgate_sidecar.capture.node import load_rules_into_pod

    if not {"KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT"} <= os.environ.keys():
        raise click.ClickException(
            "the node agent must run in a pod (KUBERNETES_SERVICE_HOST is unset); install the chart"
        )
    uvloop.run(
        run_node_agent(
            name, OperatorPorts().metrics, Path(SERVICE_ACCOUNT_DIR), lambda request: load_rules_into_pod(*request)
        )
    )
