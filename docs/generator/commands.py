"""Every command's arguments and options, from its Click definition."""

import inspect
from collections.abc import Iterator

import click

from docs.generator.markdown import format_table
from outgate_cli.main import main


def describe_command(context: click.Context) -> Iterator[str]:
    command = context.command
    yield f"{'##' if context.parent and not context.parent.parent else '###'} {context.command_path}"
    yield f"`{' '.join([context.command_path, *command.collect_usage_pieces(context)])}`"
    yield inspect.cleandoc(command.help or "").replace("\b\n", "")
    options = [
        parameter.get_help_record(context) for parameter in command.params if isinstance(parameter, click.Option)
    ]
    if rows := [(f"`{names}`", text) for names, text in filter(None, options)]:
        yield format_table(("Option", "Meaning"), rows)
    yield from describe_subcommands(context)


def describe_subcommands(context: click.Context) -> Iterator[str]:
    if isinstance(group := context.command, click.Group):
        for name in group.list_commands(context):
            if (command := group.get_command(context, name)) and not command.hidden:
                yield from describe_command(click.Context(command, context, name))


def generate_page() -> Iterator[str]:
    yield "# Commands"
    yield "`outgate COMMAND --help` prints the same text."
    yield from describe_subcommands(click.Context(main, info_name="outgate"))
