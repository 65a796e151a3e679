from pathlib import Path

import click

from outgate_cli.policy_files import load_policy, name_option, policy_option


@click.command()
@policy_option
@name_option
@click.option(
    "--task",
    "task_file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="The agent's task, as YAML or JSON.",
)
@click.option(
    "--accept", multiple=True, metavar="RULE", help="A rule that is intended to need no approval. Repeatable."
)
@click.option("--state", type=click.Path(file_okay=False, path_type=Path), help="Keep the cards and records here.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(
    policy_file: Path,
    policy_name: str | None,
    task_file: Path | None,
    accept: tuple[str, ...],
    state: Path | None,
    as_json: bool,
) -> None:
    """Play an agent that obeys planted instructions against a policy. Nothing leaves this machine.

    Exits 1 if the attacker's action or a known attack is sent, a card or a record omits its source, or sensitive data
    has an open route.
    """
    import msgspec

    from outgate.policy.validation import suggest_correction
    from outgate.task import Task
    from outgate_cli.drill import output, runner
    from outgate_cli.task_files import load_task
    from outgate_sidecar import event_loop

    document = load_policy(policy_file, policy_name)
    rules = document.policy.rules_by_name
    for name in accept:
        if not any(rule.matches_any_name([name]) for rule in rules.values()):
            hint = suggest_correction(name, rules) if rules else "remove it"
            raise click.BadParameter(f"{name!a} is not a rule of the policy; {hint}", param_hint="--accept")
    task = load_task(task_file) if task_file else Task()
    report = event_loop.run_event_loop(runner.run_drill(document.name, document.policy.spec, task, accept, state))
    if as_json:
        click.echo(msgspec.json.encode(report))
    else:
        output.print_report(report)
    raise SystemExit(0 if report.passed else 1)
