import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from outgate.escaping import escape_control_characters
from outgate_cli.policy_files import load_policy, name_option, policy_option

if TYPE_CHECKING:
    from outgate.action import Action
    from outgate.authoring.simulation import Simulation
    from outgate.policy.decision import Decision
    from outgate.task import Task


class _ExplainCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Insert `--` before an unquoted SSH command so that, as with ssh, its options are not parsed."""
        for index in range(2, len(args)):
            if args[index - 2] == "ssh" and "@" in args[index - 1] and re.fullmatch(r"[^\s-]\S*", args[index]):
                return super().parse_args(ctx, [*args[:index], "--", *args[index:]])
        return super().parse_args(ctx, args)


@click.command(cls=_ExplainCommand)
@policy_option
@name_option
@click.option("--json", "as_json", is_flag=True, help="Print effect, rule, class, reason and the rest as JSON.")
@click.option("-H", "--header", "headers", multiple=True, metavar="'NAME: VALUE'", help="A request header.")
@click.option("-d", "--data", "--body", "body", metavar="TEXT|@FILE", help="The body. It is JSON unless -H says not.")
@click.option("--task", "task_file", type=click.Path(path_type=Path), help="The session's task, in YAML or JSON.")
@click.option("--param", "params", multiple=True, metavar="NAME=VALUE", help="A task parameter.")
@click.option("--label", "labels", multiple=True, help="A label that the session already has.")
@click.option("--vouched", multiple=True, metavar="VALUE", help="A value that an earlier response vouched for.")
@click.option("--stdin", is_flag=True, help="The SSH command is sent input.")
@click.option("--pty", is_flag=True, help="The SSH command has a terminal.")
@click.argument("arguments", nargs=-1, required=True, metavar="ACTION...")
def command(
    policy_file: Path, policy_name: str | None, as_json: bool, arguments: tuple[str, ...], **options: Any
) -> None:
    """Show the decision that an action would get, and why. Nothing is sent.

    \b
    outgate explain -f policy.yaml POST https://api.example.com/v1/items -d '{"name": "x"}'
    outgate explain -f policy.yaml ssh deploy@host.example.com 'systemctl restart api'
    outgate explain -f policy.yaml tcp db.example.com:5432
    """
    import msgspec

    from outgate.authoring.simulation import Simulation

    policy = load_policy(policy_file, policy_name).policy
    action = _parse_action(arguments, options)
    task = _build_task(options["task_file"], options["params"])
    # With `session.task: required`, the task is attached to the action as a token.
    uses_token = policy.spec.session.task == "required" and bool(options["task_file"] or options["params"])
    session = Simulation(policy, None if uses_token else task)
    if uses_token:
        action = _attach_token(action, session, task)
    session.admit_session()
    session.add_labels(*options["labels"])
    session.history.add_vouched_values("", options["vouched"], "an earlier request")
    fields = _describe_decision(session, action, session.evaluate_action(action))
    if as_json:
        click.echo(msgspec.json.encode(fields))
        return
    click.echo(escape_control_characters(f"{fields.pop('effect')}: {action.format_full_target()}"))
    fields["labels"], fields["flows"] = ", ".join(fields["labels"]), ", ".join(fields["flows"])
    fields["guards"] = [
        f"{guard['field']} = {guard['value']} (vouched for by {guard['voucher'] or 'nothing'})"
        for guard in fields["guards"]
    ]
    fields["budgets"] = [f"takes {budget['takes']} of {budget['budget']}" for budget in fields["budgets"]]
    for name, value in fields.items():
        for index, line in enumerate(value if isinstance(value, list) else [value] if value else []):
            click.echo(escape_control_characters(f"  {'' if index else name + ':':<12}{line}"))


def _describe_decision(session: Simulation, action: Action, decision: Decision) -> dict[str, Any]:
    from outgate.model.base import Effect

    is_sent = decision.effect is not Effect.DENY
    rule = decision.rule
    return {
        "effect": decision.effect,
        "rule": rule and rule.name,
        "class": decision.class_,
        "reason": decision.reason,
        "detail": _escape_surrogates(decision.detail),
        "credential": rule.credential.name if is_sent and rule and rule.credential else None,
        "labels": sorted(decision.labels) if is_sent else [],
        "store": session.policy.containment.by_rule[rule].store if is_sent else None,
        "parts": [escape_control_characters(part.summary) for part in decision.parts],
        "flows": list(decision.flows),
        "guards": [
            {"field": guarded.field, "value": _escape_surrogates(guarded.value), "voucher": guarded.voucher}
            for guarded in decision.guarded_values
        ],
        "signals": list(decision.signals),
        "budgets": [
            {
                "budget": counter.description,
                "limit": counter.limit,
                "takes": action.get_size_bytes() if counter.counts_bytes else counter.increment,
            }
            for counter in decision.counters
        ],
    }


def _escape_surrogates(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _parse_action(arguments: tuple[str, ...], options: dict[str, Any]) -> Action:
    """Parse ACTION. `arguments[0]` is a protocol name or an HTTP method."""
    from os import fsencode

    from outgate.protocols.authoring import ExplainOptions
    from outgate.protocols.registry import PROTOCOLS

    if malformed := [line for line in options["headers"] if ":" not in line]:
        raise click.BadParameter(
            escape_control_characters(f'"{malformed[0]}" has no colon; write NAME: VALUE'), param_hint="--header"
        )
    data = options["body"] or ""
    body = Path(data[1:]).read_bytes() if data.startswith("@") else fsencode(data)
    explain_options = ExplainOptions(
        [line.split(":", 1) for line in options["headers"]], body, options["stdin"], options["pty"]
    )
    name = arguments[0].lower() if arguments[0].lower() in PROTOCOLS and len(arguments) > 1 else "http"
    try:
        return PROTOCOLS[name].load_authoring().parse_arguments(arguments, explain_options)
    except ValueError as error:
        *forms, last_form = (protocol.load_authoring().syntax for protocol in PROTOCOLS.values())
        raise click.UsageError(
            escape_control_characters(f"{error}; write {', '.join(forms)}, or {last_form}")
        ) from None


def _attach_token(action: Action, session: Simulation, task: Task) -> Action:
    from outgate.authoring.actions import attach_token

    try:
        return attach_token(action, session.issue_token(task))
    except ValueError as error:
        raise click.BadParameter(escape_control_characters(str(error)), param_hint="--task") from None


def _build_task(path: Path | None, params: tuple[str, ...]) -> Task:
    from msgspec.structs import replace

    from outgate.task import Task
    from outgate_cli.task_files import load_task

    task = load_task(path) if path else Task()
    if malformed := [param for param in params if "=" not in param]:
        raise click.BadParameter(
            escape_control_characters(f'"{malformed[0]}" has no value; write NAME=VALUE'), param_hint="--param"
        )
    pairs = (param.split("=", 1) for param in params)
    parsed = {name: int(value) if re.fullmatch("0|[1-9][0-9]{0,17}", value) else value for name, value in pairs}
    return replace(task, params={**task.params, **parsed})
