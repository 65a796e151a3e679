"""Checks that policies are ready and that their approval channels exist."""

from collections.abc import Iterator

import msgspec
import yaml

from outgate.checks import Check, create_failed_check, create_ok_check, create_warning_check
from outgate.model.spec import GROUP
from outgate_cli.doctor.api import ClusterApiError, DoctorClient, Json
from outgate_review.config import ChannelConfig

POLICY_API = f"/apis/{GROUP}/v1alpha1"


class _ReviewConfig(msgspec.Struct):
    channels: tuple[ChannelConfig, ...] = ()


def check_policies(api: DoctorClient, system_namespace: str) -> Iterator[Check]:
    if (policy_list := api.get_or_none(f"{POLICY_API}/agentpolicies")) is None:
        yield create_failed_check("policies", "The CRD is missing.", "Run `helm upgrade` with the same values.")
        return
    channels = read_channels(api, system_namespace)
    problems = [problem for policy in policy_list["items"] for problem in find_policy_problems(policy, channels)]
    yield from problems or [create_ok_check("policies", f"All {len(policy_list['items'])} are ready.")]


def read_channels(api: DoctorClient, system_namespace: str) -> tuple[ChannelConfig, ...]:
    config_map = api.get_or_none(f"/api/v1/namespaces/{system_namespace}/configmaps/outgate-review") or {}
    try:
        return msgspec.convert(yaml.safe_load(config_map["data"]["config.yaml"]), _ReviewConfig).channels
    except KeyError, yaml.YAMLError, msgspec.ValidationError:
        raise ClusterApiError(
            f"The ConfigMap {system_namespace}/outgate-review is missing, or of another version."
        ) from None


def find_policy_problems(policy: Json, channels: tuple[ChannelConfig, ...]) -> Iterator[Check]:
    metadata, spec = policy["metadata"], policy.get("spec", {})
    name = f"policy {metadata['namespace']}/{metadata['name']}"
    conditions = policy.get("status", {}).get("conditions", ())
    ready: Json = next((condition for condition in conditions if condition["type"] == "Ready"), {})
    if ready.get("observedGeneration") != metadata["generation"]:
        yield create_warning_check(
            name, "The operator has not seen its last edit.", "If that lasts, read the operator's log."
        )
    elif ready["status"] != "True":
        yield create_failed_check(
            name, f"Its pods are denied everything. {ready['message']}", "Correct that; no restart is needed."
        )
    if spec.get("locked"):
        yield create_warning_check(name, "It is locked.", "Remove `locked: true` when it is no longer needed.")
    approvals = spec.get("approvals", {})
    for channel_name in filter(None, (approvals.get("channel"), approvals.get("escalation", {}).get("channel"))):
        if not any(
            channel.name == channel_name and channel.matches_namespace(metadata["namespace"]) for channel in channels
        ):
            fix = "Add it to review.channels, with this namespace, or name another."
            yield create_failed_check(name, f'Its namespace has no channel "{channel_name}".', fix)
