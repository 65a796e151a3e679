from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from outgate.escaping import escape_control_characters
from outgate_cli.audit.record_selection import add_session_options, parse_time, select_entries
from outgate_cli.audit.sources import RecordSource, add_source_options
from outgate_cli.policy_files import POLICY_FILE, ceiling_option, load_policy, name_option, resolve_upstream_cas

if TYPE_CHECKING:
    from outgate.authoring.comparison import Comparison, ResultGroup
    from outgate.authoring.replay import DecisionSummary


@click.command()
@click.option("-f", "policy_file", type=POLICY_FILE, required=True, metavar="POLICY", help="The changed policy.")
@name_option
@ceiling_option
@click.option("--strict", is_flag=True, help="Exit 1 if a decision changes or cannot be evaluated.")
@click.option("--since", callback=parse_time, metavar="WHEN", help="Only actions since an age such as 7d, or a time.")
@add_session_options
@add_source_options
def command(source: RecordSource, policy_file: Path, policy_name: str | None, strict: bool, **selection: Any) -> None:
    """Show which recorded decisions a policy would change, and which cannot be evaluated. Nothing is sent.

    \b
    outgate replay -f policy.yaml --state DIR
    outgate replay -f policy.yaml -n agents --recorded-under triage --since 7d
    """
    import msgspec

    from outgate.authoring.comparison import compare_results
    from outgate.authoring.replay import replay_entries

    document = load_policy(policy_file, policy_name)
    policy = document.policy
    with suppress(click.ClickException):  # The policy's ConfigMaps may be in a cluster, and not in its file.
        policy = resolve_upstream_cas(policy_file, document)
    entries = select_entries(source, **selection)
    comparison = compare_results(replay_entries(policy, entries, selection["since"] or 0, source.find_policy))
    if source.as_json:
        click.echo(msgspec.json.encode(comparison))
    else:
        _print_comparison(comparison)
    if strict and (comparison.changed or comparison.unjudged):
        raise SystemExit(1)


def _print_comparison(comparison: Comparison) -> None:
    for title, groups in (("Would change:", comparison.changes), ("Cannot be evaluated:", comparison.doubts)):
        if groups:
            click.echo(
                "\n".join(
                    [title, *(escape_control_characters(line) for group in groups for line in _format_group(group)), ""]
                )
            )
    if comparison.unlisted:
        click.echo(f"{comparison.unlisted} more are counted and not listed.")
    click.echo(
        f"{comparison.changed} would change, {comparison.same} would not, {comparison.unjudged} cannot be evaluated."
    )
    if comparison.outside:
        click.echo(
            f"{comparison.outside} were refused by no rule (a lock, an outage or a bad request), and are left out."
        )


def _format_group(group: ResultGroup) -> list[str]:
    count_suffix = f", {group.count} times" if group.count > 1 else ""
    lines = [f"  {group.target}", f"    first in session {group.session}, record {group.seq}{count_suffix}"]
    if group.was:
        lines.append(
            f"    was {_format_decision(group.was)}" + (f"; now {_format_decision(group.now)}" if group.now else "")
        )
    if group.why:
        lines.append(f"    {'not checked' if group.now else 'because'}: {group.why}")
    return lines


def _format_decision(decision: DecisionSummary) -> str:
    rule = f'rule "{decision.rule}"' if decision.rule else "audit mode" if decision.effect == "allow" else None
    credential = decision.credential and f'credential "{decision.credential}"'
    details = ", ".join(filter(None, (rule, None if decision.effect == "allow" else decision.reason, credential)))
    return f"{decision.effect} ({details})" if details else decision.effect
