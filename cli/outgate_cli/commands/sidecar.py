import click

from outgate.pod import SETTINGS_VARIABLE


@click.command(hidden=True)
@click.option("--settings", envvar=SETTINGS_VARIABLE, required=True, show_envvar=True, help="JSON, from admission.")
def command(settings: str) -> None:
    """Run the sidecar of an agent's pod."""
    import logging

    import msgspec

    from outgate.pod import SidecarSettings
    from outgate_sidecar import event_loop
    from outgate_sidecar.pod import run_in_pod

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    try:
        event_loop.run_event_loop(run_in_pod(msgspec.json.decode(settings, type=SidecarSettings)))
    except (msgspec.DecodeError, ValueError) as error:
        raise click.ClickException(f"{SETTINGS_VARIABLE} is not valid: {error}") from None
