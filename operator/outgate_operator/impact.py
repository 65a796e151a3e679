"""Which policies a ceiling or a preset affects, for admission warnings and the ceiling's status. No I/O."""

import textwrap
from collections.abc import Iterable, Iterator, Mapping

from outgate.presets.shared import SharedPresets
from outgate_operator.pods.pod_spec import Json
from outgate_operator.policy_cache import PolicyEntry, PolicyKey, get_policy_key
from outgate_operator.resource_cache import CeilingEntry

MAX_LISTED_POLICIES = 500
"""Limit: Policies in each list of a ceiling's status. The rest are counted."""
# The API server truncates a longer warning once a response has over 4,096 characters of them, and drops later ones.
_MAX_WARNING_LENGTH = 256


def predict_ceiling_impact(entries: Iterable[PolicyEntry], ceiling: CeilingEntry) -> list[str]:
    """Return the warnings for applying `ceiling` to `entries`, which are the policies that it selects."""
    stopped: dict[PolicyKey, str] = {}
    restricted: dict[PolicyKey, str] = {}
    name = ceiling.ceiling.name if ceiling.ceiling else ""
    for entry in entries:
        others = (other for other in entry.ceilings if other.ceiling and other.ceiling.name != name)
        result = entry.with_ceilings((*others, ceiling))
        if name in result.lock_causes:
            stopped[get_policy_key(entry.raw)] = result.lock_causes[name]
        elif name in result.restricting_ceilings:
            restricted[get_policy_key(entry.raw)] = ""
    return [
        *_format_names("this ceiling stops", stopped),
        *_format_names("this ceiling restricts", restricted),
        *_format_causes(stopped),
    ]


def predict_preset_impact(entries: Iterable[PolicyEntry], presets: SharedPresets) -> list[str]:
    """Return the warnings for compiling `entries`, which are the policies that use a preset, with `presets`."""
    stopped: dict[PolicyKey, str] = {}
    changed: dict[PolicyKey, str] = {}
    for entry in entries:
        result = PolicyEntry.compile(entry.raw, presets).with_ceilings(entry.ceilings)
        if result.error:
            stopped[get_policy_key(entry.raw)] = result.error
        elif result.spec != entry.spec:
            changed[get_policy_key(entry.raw)] = ""
    return [
        *_format_names("this preset stops", stopped),
        *_format_names("this preset changes", changed),
        *_format_causes(stopped),
    ]


def _format_names(action: str, policies: Mapping[PolicyKey, str]) -> list[str]:
    """The names precede the causes, so that they are the last to be dropped."""
    prefix = f"{action} {len(policies)} {'policy' if len(policies) == 1 else 'policies'}: "
    names = ", ".join("/".join(key) for key in sorted(policies))
    return textwrap.wrap(
        names, _MAX_WARNING_LENGTH, initial_indent=prefix, subsequent_indent=prefix, break_on_hyphens=False
    )


def _format_causes(policies: Mapping[PolicyKey, str]) -> Iterator[str]:
    return (f"{'/'.join(key)}: {cause}" for key, cause in sorted(policies.items())[:20])


def build_ceiling_status(name: str, generation: int, entries: Mapping[PolicyKey, PolicyEntry]) -> Json:
    """Return the status of the ceiling `name`. An empty list is None, which removes the field in a merge patch."""
    stopped = sorted((key, entry.lock_causes[name]) for key, entry in entries.items() if name in entry.lock_causes)
    restricted = sorted(key for key, entry in entries.items() if name in entry.restricting_ceilings)
    return {
        "observedGeneration": generation,
        "stopped": len(stopped),
        "restricted": len(restricted),
        "stoppedPolicies": [
            {"policy": "/".join(key), "message": cause[:_MAX_WARNING_LENGTH]}
            for key, cause in stopped[:MAX_LISTED_POLICIES]
        ]
        or None,
        "restrictedPolicies": ["/".join(key) for key in restricted[:MAX_LISTED_POLICIES]] or None,
    }
