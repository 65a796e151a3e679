"""YAML output of a suggested policy. Recorded text appears only in PyYAML's scalars and in escaped comments."""

import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from outgate.loader.yaml_dialect import dump_documents
from outgate.protocols.authoring import SuggestedRule
from outgate.protocols.registry import PROTOCOLS

MAX_COMMENT_CHARACTERS = 300
MAX_LISTED_OMISSIONS = 200
"""Limit: Omitted actions that `suggest` lists in its YAML. Beyond it, the rest are counted, and `--json` lists all."""


def add_suggested_rules(document: Mapping[str, Any], suggestions: Sequence[SuggestedRule]) -> dict[str, Any]:
    """Return `document` in enforce mode, with the complete `suggestions` appended to its rules."""
    spec = {name: value for name, value in document["spec"].items() if name != "mode"}
    for suggestion in suggestions:
        if suggestion.complete:
            spec[suggestion.protocol] = [*(spec.get(suggestion.protocol) or ()), suggestion.rule]
    return {**document, "spec": spec}


def format_policy_yaml(
    document: Mapping[str, Any],
    suggestions: Sequence[SuggestedRule],
    heading: Iterable[str],
    omitted: Mapping[str, str],
) -> str:
    """Format the result of `add_suggested_rules` as YAML, with each suggestion's notes as comments."""
    spec = document["spec"]
    lines = [
        *map(_format_comment, heading),
        dump_yaml({name: value for name, value in document.items() if name != "spec"}),
    ]
    settings = {name: value for name, value in spec.items() if name not in ("mode", *PROTOCOLS)}
    body = [dump_yaml(settings)] if settings else []
    for protocol in PROTOCOLS:
        body += _format_rules(
            protocol, spec.get(protocol) or [], [item for item in suggestions if item.protocol == protocol]
        )
    empty = not add_suggested_rules(document, suggestions)["spec"]
    lines += ["spec: {}" if empty else "spec:", textwrap.indent("\n".join(body), "  ")]
    if omitted:
        omission_lines = [
            f"  {target[:150]}: {reason}" for target, reason in sorted(omitted.items())[:MAX_LISTED_OMISSIONS]
        ]
        overflow_lines = (
            [f"  and {len(omitted) - MAX_LISTED_OMISSIONS} more"] if len(omitted) > MAX_LISTED_OMISSIONS else []
        )
        lines += map(_format_comment, ["Left out, so this policy refuses them:", *omission_lines, *overflow_lines])
    return "\n".join(filter(None, lines)) + "\n"


def _format_rules(protocol: str, existing_rules: list[Any], suggestions: list[SuggestedRule]) -> Iterator[str]:
    if existing_rules or suggestions:
        yield f"{protocol}:" if existing_rules or any(item.complete for item in suggestions) else f"# {protocol}:"
    lines = [dump_yaml(existing_rules)] if existing_rules else []
    for suggestion in suggestions:
        rule = dump_yaml([suggestion.rule])
        lines += [
            *map(_format_comment, suggestion.notes),
            rule if suggestion.complete else textwrap.indent(rule, "# ", bool),
        ]
    yield from (textwrap.indent(line, "  ") for line in lines)


def dump_yaml(value: Any) -> str:
    """Format `value` as YAML, with non-ASCII characters escaped."""
    if isinstance(value, dict) and all(not isinstance(item, dict | list) for item in value.values()):
        return dump_documents([value], width=110).rstrip("\n")
    return dump_documents([value], default_flow_style=None, width=110).rstrip("\n")


def _format_comment(text: str) -> str:
    return f"# {text[:MAX_COMMENT_CHARACTERS].encode('unicode_escape').decode()}"
