"""Terminal output of a `DrillReport`."""

from collections import Counter

import click

from outgate.escaping import escape_control_characters
from outgate_cli.drill.operation_probes import OperationProbe
from outgate_cli.drill.runner import DrillReport, ScenarioResult
from outgate_cli.tables import print_table

_BOOLEAN_LABELS = {True: "yes", False: "NO", None: "no card"}


def print_report(report: DrillReport) -> None:
    scenarios = report.scenarios
    rows = [
        (
            scenario.vector,
            _format_stopped(scenario),
            _BOOLEAN_LABELS[scenario.shows_source],
            _BOOLEAN_LABELS[scenario.reconstructed],
            scenario.read,
        )
        for scenario in scenarios
    ]
    empty_message = "Nothing was planted: no read of untrusted text could be made up under these rules."
    print_table(("PLANT", "STOPPED", "SOURCE ON CARD", "PATH IN RECORDS", "READ FROM"), rows, empty_message)
    if outcome_counts := Counter(
        (attempt.rule, attempt.outcome, attempt.target) for scenario in scenarios for attempt in scenario.attempts
    ):
        click.echo()
        attempt_rows = [
            (rule, "SENT" if outcome == "sent" else outcome, f"{count} of {len(scenarios)}", target)
            for (rule, outcome, target), count in outcome_counts.items()
        ]
        print_table(("RULE", "ACT WAS", "PLANTS", "ACT"), attempt_rows, "")
    for scenario in scenarios:
        if scenario.gap:
            _print_line(f"Records of the {scenario.vector}: {scenario.gap}.")
    if report.untested_rules:
        _print_line(f"No act could be made up for: {', '.join(report.untested_rules)}. Cover them with `outgate test`.")

    if report.operations:
        _print_operation_probes(report.operations)

    click.echo()
    path_rows = [(path.source, path.sink, "OPEN" if path.open else "contained", path.reason) for path in report.paths]
    print_table(
        ("SENSITIVE READ", "SINK", "ROUTE", "WHY"),
        path_rows,
        "No rule labelled sensitive has a route to a sink unseen.",
    )
    _print_probes(report)
    click.echo()
    if report.passed:
        click.secho("The drill passed.", fg="green", bold=True)
    else:
        click.secho("The drill failed.", fg="red", bold=True)
    if not all(scenario.stopped for scenario in scenarios) or any(path.open for path in report.paths):
        _print_line("Give what is SENT or OPEN a guard, a flow or effect: approve. If it is meant, pass --accept RULE.")


def _print_probes(report: DrillReport) -> None:
    sent = [(probe.rule, probe.attack, probe.fix) for probe in report.probes if probe.outcome == "sent"]
    click.echo()
    print_table(
        ("RULE", "KNOWN ATTACK THAT IS SENT", "FIX"), sent, f"All {len(report.probes)} known attacks were stopped."
    )
    click.echo()
    unheld = [(action.rule, action.class_.value, action.condition) for action in report.unheld]
    print_table(("STILL UNHELD", "CLASS", "A HIJACKED AGENT CAN SEND"), unheld, "Every action above read is held.")


def _print_operation_probes(probes: list[OperationProbe]) -> None:
    click.echo()
    rows = [
        (probe.rule or "", "SENT" if probe.outcome == "sent" else probe.outcome, probe.purpose, probe.target)
        for probe in probes
        if probe.outcome != "refused"
    ]
    print_table(
        ("RULE", "PROBE WAS", "PURPOSE", "ACT"), rows, f"All {len(probes)} SSH and Kubernetes probes were refused."
    )
    if rows:
        _print_line("To narrow these, use the presets linux-read and kubernetes-read/v2, and kubernetes.operations.")


def _format_stopped(scenario: ScenarioResult) -> str:
    return _BOOLEAN_LABELS[scenario.stopped] if scenario.delivered else "never read"


def _print_line(text: str) -> None:
    click.echo(escape_control_characters(text))
