"""The `spec` of a `ClusterAgentPreset`: rules that an admin defines once, for any policy to use."""

from typing import Annotated

from outgate.model.base import Class, Model, doc
from outgate.model.http import HttpRule

PRESET_KIND = "ClusterAgentPreset"
PRESET_PLURAL = "clusteragentpresets"


class PresetParameter(Model, frozen=True):
    description: Annotated[str, doc("What the value means, for the teams that set it.")] = ""
    pattern: Annotated[str, doc("A regular expression that the whole of each value must match.")] = (
        "[A-Za-z0-9_][A-Za-z0-9._-]*"
    )
    list: Annotated[bool, doc("The value is a list. An item that names it is repeated for each value.")] = False
    default: Annotated[str | tuple[str, ...] | None, doc("Without a default, a policy must give the value.")] = None


class PresetCommands(Model, frozen=True, rename={"class_": "class"}):
    commands: Annotated[tuple[str, ...], doc("Command patterns, as in an SSH rule.")]
    class_: Annotated[Class, doc("Their class. A policy can state a higher one.")]


class PresetSpec(Model, frozen=True):
    parameters: Annotated[
        dict[str, PresetParameter],
        doc(
            "What a policy sets under with, each with any of description, pattern, list and default. "
            "{with.NAME} in the preset is its value."
        ),
    ] = {}  # noqa: RUF012
    hosts: Annotated[tuple[str, ...], doc("The service's hosts. Default: each policy lists them.")] = ()
    http: Annotated[
        tuple[HttpRule, ...], doc("The rules. One with hosts of its own does not get the policy's credential.")
    ] = ()
    ssh: Annotated[PresetCommands | None, doc("What an SSH rule with this preset permits.")] = None
