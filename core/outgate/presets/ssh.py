"""Expands the `preset` of an SSH rule into its `commands`."""

from msgspec.structs import replace

from outgate.model.base import Class, Effect
from outgate.model.ssh import SshRule
from outgate.policy.findings import FindingCollector, PolicyError
from outgate.policy.validation import convert_to_model, suggest_correction
from outgate.presets.linux import LinuxRead
from outgate.presets.shared import SHARED_PRESET_HINT, SharedPreset, validate_shared_hosts

SSH_PRESETS = {"linux-read": LinuxRead, "linux-read/v1": LinuxRead}


def expand_ssh_preset(entry: SshRule, report: FindingCollector, shared: SharedPreset | None = None) -> SshRule:
    """Return `entry` with the preset's patterns as its `commands`. Raise `PolicyError` if there are none to use."""
    if entry.preset is None:
        report.for_field("with").add_error(f'rule "{entry.name}" names no preset; add one, or remove with')
    elif not (shared.spec.ssh if shared else entry.preset in SSH_PRESETS):
        report.for_field("preset").add_error(
            f'"{entry.preset}" is not an SSH preset; {suggest_correction(entry.preset, SSH_PRESETS)} '
            f"{SHARED_PRESET_HINT}"
        )
    elif entry.effect is Effect.DENY:
        report.for_field("effect").add_error("a preset only permits; write the deny as a rule of its own")
    else:
        # With a terminal or a variable such as PAGER, several of the programs start another.
        excluded_fields = {
            "commands": entry.commands,
            "anyCommand": entry.any_command,
            "pty": entry.pty,
            "env": entry.env,
        }
        for field in filter(excluded_fields.get, excluded_fields):
            report.for_field(field).add_error(f'the preset "{entry.preset}" decides this; move it to another rule')
        hosts = entry.hosts
        if shared and (spec := shared.substitute_arguments(entry.with_, report.for_field("with"))).ssh:
            validate_shared_hosts(entry, spec, report)
            commands, preset_class, hosts = spec.ssh.commands, spec.ssh.class_, hosts or spec.hosts
        else:
            preset = convert_to_model(entry.with_ or {}, SSH_PRESETS[entry.preset], report.for_field("with"))
            commands, preset_class = tuple(preset.generate_patterns()), Class.READ
        class_ = entry.class_ or (None if entry.writes_without_commands else preset_class)
        if class_ and class_.rank < preset_class.rank:
            report.for_field("class").add_error(f'the preset "{entry.preset}" has class {preset_class}; remove this')
        return replace(entry, preset=None, with_=None, hosts=hosts, commands=commands, class_=class_)
    raise PolicyError(report.findings)
