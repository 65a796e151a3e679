from pathlib import Path

import click


@click.command()
@click.option(
    "--config", "config_file", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="YAML settings."
)
@click.option("--state", type=click.Path(file_okay=False, path_type=Path), help="Serve one local session from here.")
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="With --state: the port. Default: a free one.")
@click.option(
    "--token-file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="With --state: keep the token here, so that the next start is the same session.",
)
def command(config_file: Path | None, state: Path | None, port: int, token_file: Path | None) -> None:
    """Run the review service.

    In a cluster it needs --config. With --state it listens on loopback, prints its address and token file
    as one line of JSON, and stops when the pipe on its stdin closes.
    """
    if not state and (not config_file or port or token_file):
        raise click.UsageError("give --config alone for a cluster, or --state DIR for a local run")

    import asyncio
    import logging
    import os
    import signal
    import stat

    import msgspec
    import uvloop

    from outgate_review import config, local
    from outgate_review.errors import StartupError

    async def serve(settings: config.ReviewConfig) -> None:
        stop = asyncio.Event()
        loop = asyncio.get_running_loop()
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(signal_number, stop.set)
        if not state:
            from outgate_review import cluster

            async with cluster.serve(settings):
                await stop.wait()
            return

        def read_stdin() -> None:
            if not os.read(0, 4096):
                loop.remove_reader(0)
                stop.set()

        if stat.S_IFMT(os.fstat(0).st_mode) in (stat.S_IFIFO, stat.S_IFSOCK):
            loop.add_reader(0, read_stdin)
        async with local.serve(state, settings, port, token_file) as link:
            click.echo(msgspec.json.encode(link))
            await stop.wait()

    logging.basicConfig(format="outgate review: %(message)s" if state else "%(asctime)s %(levelname)s %(message)s")
    if not state:
        logging.getLogger("outgate_review").setLevel(logging.INFO)
    try:
        uvloop.run(serve(config.load_config(config_file) if config_file else config.ReviewConfig()))
    except StartupError as error:
        raise click.ClickException(str(error)) from None
