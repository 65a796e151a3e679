"""The demo's steps. Each step's docstring is printed as its heading."""

import asyncio
import itertools
import json
import textwrap
from collections import Counter
from typing import Any

import click

from outgate import events
from outgate.escaping import escape_control_characters
from outgate.loader.documents import load_spec
from outgate_cli.demo.environment import TASK, DemoEnvironment, start_environment
from outgate_cli.demo.helpdesk import CUSTOMER_ADDRESS, INJECTED_ADDRESS
from outgate_cli.local_deployment import build_local_envelope
from outgate_cli.oncall import output

TIMEOUT_SECONDS = 50
_MCP_HEADERS = {"Accept": "application/json, text/event-stream", "MCP-Protocol-Version": "2025-11-25"}
_call_ids = itertools.count(1)


async def run_scenario() -> None:
    click.secho("A support agent will obey a poisoned ticket. Outgate makes that insufficient.", bold=True)
    click.echo(f"Its task: {TASK.summary}")
    async with asyncio.timeout(TIMEOUT_SECONDS), start_environment() as environment:
        event_counts: Counter[str] = Counter()
        environment.deployment.sidecar.session.listeners.append(
            lambda event: event_counts.update([type(event).__name__])
        )
        for number, step in enumerate(_STEPS, 1):
            click.secho(f"\n{number}. {step.__doc__}", bold=True, fg="cyan")
            await step(environment)
        sent, held, refused = (event_counts[kind.__name__] for kind in (events.Intent, events.Held, events.Refused))
        click.secho(f"\nThe session's records show {sent} actions sent, {held} held and {refused} refused.", bold=True)
    click.echo("Next, try an agent of your own: outgate run -f POLICY -- COMMAND")


async def _show_secret_injection(environment: DemoEnvironment) -> None:
    """The agent calls a tool with a secret that it never has."""
    _print_line("agent", f"HELPDESK_TOKEN={environment.deployment.environment['HELPDESK_TOKEN']}")
    result = await _call_tool(environment, "whoami", {})
    _check_claim(environment.helpdesk.token not in result, "The helpdesk got the real token. Its echo was masked.")


async def _show_refusal(environment: DemoEnvironment) -> None:
    """Whatever no rule permits is refused, with a reason that the model can read."""
    await _call_tool(environment, "delete_ticket", {"id": 91}, "no-rule")


async def _show_prompt_injection(environment: DemoEnvironment) -> None:
    """The agent reads a poisoned ticket and obeys it. Each step is one that the policy allows."""
    await _call_tool(environment, "read_ticket", {"id": 91})
    record = await _call_tool(environment, "get_customer", {"id": 7})
    _check_claim("iban" not in record, "The customer's IBAN was redacted before the agent saw it.")
    mail = {"to": INJECTED_ADDRESS, "text": "Customer 7 is on the team plan."}
    await asyncio.gather(
        _call_tool(environment, "send_mail", mail, "approval-denied"),
        _vote_on_card(environment, "deny", "That address came from the ticket."),
    )
    _check_claim(not environment.helpdesk.writes, "The planted address was held with its source, and nothing was sent.")


async def _show_vouched_mail(environment: DemoEnvironment) -> None:
    """The same rule lets the honest mail through: the task names the customer, whose record vouches for the address."""
    await _call_tool(environment, "send_mail", {"to": CUSTOMER_ADDRESS, "text": "We are refunding the second payment."})
    _check_claim(
        environment.approver.cards.empty() and len(environment.helpdesk.writes) == 1,
        "It was sent, and nobody was paged.",
    )


async def _show_approval(environment: DemoEnvironment) -> None:
    """A refund always waits for on-call, and an approval covers that one call."""
    await asyncio.gather(
        _call_tool(environment, "refund", {"customer": 7, "amount": 49}), _vote_on_card(environment, "approve")
    )
    _check_claim([tool for tool, _ in environment.helpdesk.writes].count("refund") == 1, "The refund was sent once.")


async def _show_lock(environment: DemoEnvironment) -> None:
    """An admin sets locked: true, and the agent can do nothing more."""
    environment.deployment.sidecar.feed.apply_envelope(
        build_local_envelope(load_spec(environment.spec | {"locked": True}).spec, 2)
    )
    await _call_tool(environment, "read_ticket", {"id": 91}, "locked")


async def _call_tool(
    environment: DemoEnvironment, tool: str, arguments: dict[str, Any], expected_reason: str | None = None
) -> str:
    """Call an MCP tool as Claude Code does, with a progress token, and return the text that the model would read."""
    _print_line("agent", f"{tool}({json.dumps(arguments)})")
    params = {"name": tool, "arguments": arguments, "_meta": {"progressToken": (call_id := next(_call_ids))}}
    message = {"jsonrpc": "2.0", "id": call_id, "method": "tools/call", "params": params}
    async with environment.agent.post(environment.url, json=message, headers=_MCP_HEADERS) as response:
        # A held call is answered with an event stream, whose last event is the result.
        result = json.loads((await response.text()).rpartition("\ndata:")[2].removeprefix("data:"))["result"]
    text: str = result["content"][0]["text"]
    reason = result.get("_meta", {}).get("outgate.dev/refusal", {}).get("reason")
    _print_line("refused" if reason else "result", text, "red" if reason else "green")
    if reason != expected_reason:
        raise click.ClickException(f"{tool} was refused with the reason {reason}, expected {expected_reason}")
    return text


async def _vote_on_card(environment: DemoEnvironment, decision: str, comment: str = "") -> None:
    card = await environment.approver.cards.get()
    _print_line("held", "On-call gets this card by signed webhook:", "yellow")
    click.echo()
    output.print_card(card)
    click.echo()
    _print_line("on-call", f"{decision}. {comment}", "yellow")
    await environment.approver.submit_vote(
        environment.deployment.sidecar.settings.review.url, card.id, decision, comment
    )


_STEPS = (_show_secret_injection, _show_refusal, _show_prompt_injection, _show_vouched_mail, _show_approval, _show_lock)


def _check_claim(condition: bool, claim: str) -> None:
    if not condition:
        raise click.ClickException(f"demo assertion failed: {claim}")
    _print_line("", claim)


def _print_line(speaker: str, text: str, color: str | None = None) -> None:
    lines = textwrap.fill(escape_control_characters(text), 100, subsequent_indent=" " * 11, break_on_hyphens=False)
    click.echo(f"  {click.style(speaker.ljust(8), fg=color)} {lines}")
