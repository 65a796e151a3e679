from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from outgate.escaping import escape_control_characters
from outgate_cli.audit.record_selection import add_session_options, select_entries
from outgate_cli.audit.sources import RecordSource, add_source_options
from outgate_cli.policy_files import POLICY_FILE, load_policy, name_option, presets_option

if TYPE_CHECKING:
    from outgate.authoring.suggestions import RecordedUsage


@click.command()
@click.option("-f", "policy_file", type=POLICY_FILE, metavar="POLICY", help="Keep this policy, and add what it lacked.")
@name_option
@presets_option
@click.option("--refused", is_flag=True, help="Also permit what was refused for lack of a rule.")
@add_session_options
@add_source_options
def command(
    source: RecordSource, policy_file: Path | None, policy_name: str | None, refused: bool, **selection: Any
) -> None:
    """Print a policy that permits what sessions did, and little else. Read it before you apply it.

    \b
    outgate run -f audit.yaml --state DIR -- COMMAND
    outgate suggest --state DIR > policy.yaml
    """
    import msgspec

    from outgate.authoring import yaml_writer
    from outgate.authoring.suggestions import RecordedUsage, suggest_rules
    from outgate.authoring.workload_settings import add_workload_settings

    base = load_policy(policy_file, policy_name) if policy_file else None
    usage = RecordedUsage()
    try:
        usage.add_entries(
            select_entries(source, **selection), unmatched_only=base is not None, include_refusals=refused
        )
        rules = suggest_rules(usage, base.policy.rules_by_name if base else ())
    except OverflowError as error:
        raise click.ClickException(str(error)) from None
    if not usage.action_count and (usage.unreadable_count or not base):
        raise click.ClickException(" ".join(["no recorded action needs a rule.", *_format_caveats(usage)]))
    document = base.yaml_document.value if base else _build_empty_policy(usage)
    ca_notes = [] if base else _copy_recorded_ca(source, usage, document)
    document = add_workload_settings(document, usage.inbound_ports, rules)
    if source.as_json:
        output = {"policy": yaml_writer.add_suggested_rules(document, rules), "drafts": rules, "leftOut": usage.omitted}
        click.echo(msgspec.json.encode(output))
        return
    heading = [
        f"Suggested from {usage.action_count} recorded actions. "
        "If the agent was hijacked then, this permits what it did.",
        "Records do not show which hosts need a credential, or which responses are sensitive.",
        *ca_notes,
        *_format_caveats(usage),
    ]
    click.echo(yaml_writer.format_policy_yaml(document, rules, heading, usage.omitted), nl=False)
    for other in base.other_objects if base else ():
        click.echo(f"---\n{yaml_writer.dump_yaml(other)}")
    check_count = sum("class" in suggestion.rule for suggestion in rules)
    click.echo(
        f"outgate: rules suggested: {len(rules)}; marked CHECK: {check_count}; left out: {len(usage.omitted)}", err=True
    )


def _format_caveats(usage: RecordedUsage) -> list[str]:
    caveats = (
        (
            usage.permitted_count,
            "Actions whose rule's approvals, labels and guards are lost here: {}. -f POLICY keeps them.",
        ),
        (usage.refused_count, "Actions that were refused for lack of a rule: {}. --refused permits those too."),
        (usage.unreadable_count, "Records that could not be read: {}. --identity gives an auditor's key."),
    )
    return [text.format(count) for count, text in caveats if count]


def _copy_recorded_ca(source: RecordSource, usage: RecordedUsage, document: dict[str, Any]) -> list[str]:
    """Set `spec.upstreamCA` in `document` to the recorded policy's, and return notes on the CAs that are not copied."""
    from outgate.authoring.ca_changes import iterate_cas
    from outgate_review.auth import LOCAL_NAMESPACE

    namespace = document["metadata"].get("namespace", LOCAL_NAMESPACE)
    if (recorded := source.find_policy(namespace, usage.policy_hash)) is None:
        return ["If the recorded policy had an upstreamCA, add it to spec."]
    # In local mode a ConfigMap is in the recorded policy's file, which the output does not include.
    cas = dict(iterate_cas(recorded.effective if namespace == LOCAL_NAMESPACE else recorded.source.spec))
    if policy_ca := cas.pop(None, None):
        document["spec"]["upstreamCA"] = {key: value for key, value in policy_ca.items() if value}
    return [f"Rules whose own upstreamCA is lost here: {len(cas)}. -f POLICY keeps them."] if cas else []


def _build_empty_policy(usage: RecordedUsage) -> dict[str, Any]:
    """Build a policy without rules, with the name, namespace and service accounts of the recorded sessions."""
    from outgate.loader.documents import API_VERSION
    from outgate.model.spec import KIND
    from outgate_review.auth import LOCAL_NAMESPACE

    start_events = [entry.event for entry in usage.start_entries]
    names = sorted({(event["pod"].partition("/")[0], event.get("policy", "suggested")) for event in start_events})
    if len(names) != 1:
        policy_list = ", ".join("/".join(pair) for pair in names[:10])
        raise click.ClickException(
            escape_control_characters(
                f"the sessions ran under several policies ({policy_list}); choose one with -n and --recorded-under"
            )
        )
    namespace, name = names[0]
    accounts = sorted({event["serviceAccount"] for event in start_events if "serviceAccount" in event})
    metadata, spec = {"name": name, "namespace": namespace}, {"serviceAccounts": accounts}
    if namespace == LOCAL_NAMESPACE:
        # In local mode the namespace is a placeholder and the service account is the OS user.
        del metadata["namespace"], spec["serviceAccounts"]
    return {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": spec}
