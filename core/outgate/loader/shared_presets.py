"""Validates the `spec` of a `ClusterAgentPreset`."""

import re

from msgspec.structs import replace

from outgate.model.approvals import Approvals
from outgate.model.preset import PresetParameter, PresetSpec
from outgate.policy.findings import FindingCollector, PolicyError
from outgate.policy.rules import CompileContext
from outgate.policy.validation import convert_to_model
from outgate.presets import MAX_RULE_SUFFIX_LENGTH, PRESETS
from outgate.presets.shared import SharedPreset, get_parameter_type
from outgate.presets.ssh import SSH_PRESETS
from outgate.protocols.registry import PROTOCOLS

MAX_PRESET_RULES = 200
"""Limit: Rules in a `ClusterAgentPreset`. Beyond it, the preset is invalid."""

_PARAMETER_NAME = re.compile(r"[a-z][A-Za-z0-9]{0,62}")


def load_preset(name: str, raw: object) -> SharedPreset:
    """Validate a decoded `spec`. Raise `PolicyError`."""
    spec, report = convert_to_model(raw, PresetSpec), FindingCollector()
    if not (spec.http or spec.ssh):
        report.add_error("the preset permits nothing; add http or ssh")
    if len(spec.http) > MAX_PRESET_RULES:
        report.for_field("http").add_error(f"there are {len(spec.http)} rules and the limit is {MAX_PRESET_RULES}")
    for parameter_name, parameter in spec.parameters.items():
        _validate_parameter(parameter_name, parameter, report.for_field("parameters", parameter_name))
    for index, rule in enumerate(spec.http):
        rule_report = report.for_field("http", index)
        for field, value in {
            "preset": rule.preset,
            "with": rule.with_,
            "credential": rule.credential,
            "group": rule.group,
        }.items():
            if value is not None:
                rule_report.for_field(field).add_error("only a policy can set this; remove it")
        if len(rule.name) > MAX_RULE_SUFFIX_LENGTH:
            rule_report.for_field("name").add_error(f"use at most {MAX_RULE_SUFFIX_LENGTH} characters")
        if any(earlier.name == rule.name for earlier in spec.http[:index]):
            rule_report.for_field("name").add_error(f'"{rule.name}" is used twice; give each a name of its own')
    preset = SharedPreset(name, spec)
    if not report.findings:
        _validate_example(preset, report)
    if errors := [finding for finding in report.findings if finding.error]:
        raise PolicyError(errors)
    return preset


def check_preset_name(name: str) -> str | None:
    """Return an error if a new preset would hide a built-in one.

    An existing preset keeps a name that a later release gives to a built-in one, so that no upgrade changes a policy.
    """
    is_built_in = f"{name}/v1" in PRESETS or name in SSH_PRESETS
    return f'"{name}" is a built-in preset; choose another name, such as acme-{name}' if is_built_in else None


def _validate_parameter(name: str, parameter: PresetParameter, report: FindingCollector) -> None:
    if not _PARAMETER_NAME.fullmatch(name):
        report.add_error(f'"{name}" is not a parameter\'s name; write one such as projectKey')
    try:
        re.compile(parameter.pattern)
        parameter_type = get_parameter_type(parameter)
        if parameter.default is not None:
            convert_to_model(parameter.default, parameter_type, report.for_field("default"))
    except re.PatternError as error:
        report.for_field("pattern").add_error(f'"{parameter.pattern}" is not a regular expression: {error}')
    except PolicyError as error:
        report.findings += error.findings


def _validate_example(preset: SharedPreset, report: FindingCollector) -> None:
    """Compile the rules with example values, so that the admin sees an error before any team does."""
    examples = {name: _create_example_value(parameter) for name, parameter in preset.spec.parameters.items()}
    try:
        spec = preset.substitute_values(examples)
    except ValueError as error:
        report.add_error(str(error))
        return
    context = CompileContext({}, Approvals())
    for index, rule in enumerate(spec.http):
        rule = replace(rule, hosts=rule.hosts or spec.hosts or ("example.com",))
        PROTOCOLS["http"].compile_rule(rule, context, report.for_field("http", index))
    if spec.ssh:
        from outgate.protocols.ssh.patterns import CommandPattern

        report.for_field("ssh", "commands").parse_items(spec.ssh.commands, CommandPattern)


def _create_example_value(parameter: PresetParameter) -> str | tuple[str, ...]:
    value = "1" if re.fullmatch(parameter.pattern, "1") and not re.fullmatch(parameter.pattern, "a") else "a"
    return parameter.default or ((value,) if parameter.list else value)
