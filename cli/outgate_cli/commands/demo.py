import click


@click.command()
@click.option("--show-policy", is_flag=True, help="Print the demo's policy, and stop.")
def command(show_policy: bool) -> None:
    """Run an end-to-end demonstration on this machine, with no cluster."""
    from outgate_cli.demo import environment, scenario
    from outgate_sidecar import event_loop

    if show_policy:
        click.echo(environment.POLICY, nl=False)
    else:
        event_loop.run_event_loop(scenario.run_scenario())
