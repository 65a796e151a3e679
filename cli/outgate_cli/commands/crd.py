import click


@click.command(hidden=True)
@click.option("--ceiling", is_flag=True, help="Print the ClusterAgentPolicy CRD instead.")
@click.option("--preset", is_flag=True, help="Print the ClusterAgentPreset CRD instead.")
def command(ceiling: bool, preset: bool) -> None:
    """Print the AgentPolicy CustomResourceDefinition."""
    from outgate.loader.crd import build_ceiling_crd, build_policy_crd, build_preset_crd
    from outgate.loader.yaml_dialect import dump_documents

    click.echo("# Generated from the policy model by `make crds`. Do not edit.")
    build_crd = build_ceiling_crd if ceiling else build_preset_crd if preset else build_policy_crd
    click.echo(dump_documents([build_crd()]), nl=False)
