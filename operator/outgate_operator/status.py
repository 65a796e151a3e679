"""Policy reconciliation: read each policy's ConfigMaps, and report the result in statuses and in Events.

Every replica runs this loop. A status patch is conditional on the `resourceVersion` that it describes, so only one
replica's write succeeds.
"""

import asyncio
import logging

from outgate.loader.documents import API_VERSION
from outgate.model.spec import KIND
from outgate.protocols.registry import get_rule_specs
from outgate_kubernetes.client import ApiError
from outgate_operator import metrics
from outgate_operator.api import CEILINGS_PATH, InClusterClient, get_policy_path
from outgate_operator.events import MAX_MESSAGE_LENGTH, get_timestamp, post_event
from outgate_operator.impact import build_ceiling_status
from outgate_operator.pods.pod_spec import Json, get_list, get_object
from outgate_operator.policy_cache import ConfigMaps, PolicyCache, PolicyEntry, PolicyKey, get_policy_key

log = logging.getLogger(__name__)

_MAX_EFFECTS = 50
"""Limit: Entries in a policy's `status.ceilingEffects`. The rest are omitted, and still apply."""
_WORKER_COUNT = 8


async def reconcile_policies(api: InClusterClient, cache: PolicyCache) -> None:
    async def drain_dirty_keys() -> None:
        while cache.dirty_keys:
            try:
                await _reconcile_policy(api, cache, cache.dirty_keys.pop())
            except ApiError as error:
                if error.status not in (404, 409):
                    log.warning("Cannot reconcile a policy: %s", error)

    while await cache.dirty_event.wait():
        cache.dirty_event.clear()
        await asyncio.gather(*(drain_dirty_keys() for _ in range(_WORKER_COUNT)))
        await _report_ceiling_statuses(api, cache)
        failed_count = sum(bool(entry.error) for entry in cache.entries.values())
        metrics.POLICIES.labels("false").set(failed_count)
        metrics.POLICIES.labels("true").set(len(cache.entries) - failed_count)


async def _report_ceiling_statuses(api: InClusterClient, cache: PolicyCache) -> None:
    for name, stored in list(cache.ceilings.objects.items()) if cache.is_fresh else ():
        if cache.ceilings.objects.get(name) is not stored:
            continue
        status = build_ceiling_status(name, stored["metadata"]["generation"], cache.entries)
        if any(get_object(stored, "status").get(field) != value for field, value in status.items()):
            patch = {"metadata": {"resourceVersion": stored["metadata"]["resourceVersion"]}, "status": status}
            try:
                await api.call("PATCH", f"{CEILINGS_PATH}/{name}/status", patch)
            except ApiError as error:
                if error.status not in (404, 409):
                    log.warning("Cannot report a ceiling's status: %s", error)


async def read_config_maps(api: InClusterClient, namespace: str, entry: PolicyEntry) -> ConfigMaps:
    config_maps = {
        name: await api.get_or_none(f"/api/v1/namespaces/{namespace}/configmaps/{name}")
        for name in sorted(entry.config_map_names)
    }
    return {name: item and get_object(item, "data") for name, item in config_maps.items()}


async def _reconcile_policy(api: InClusterClient, cache: PolicyCache, key: PolicyKey) -> None:
    if (entry := cache.entries.get(key)) is None:
        return
    try:
        resolved = entry.with_config_maps(await read_config_maps(api, key[0], entry))
    except ApiError as error:
        log.warning("Cannot read a ConfigMap: %s", error)
        resolved = entry.with_config_maps(entry.config_maps or {})
    if cache.entries.get(key) is not entry:
        return
    if resolved is not entry:
        cache.set_entry(key, resolved)
    await _report_status(api, resolved)


async def _report_status(api: InClusterClient, entry: PolicyEntry) -> None:
    metadata, reported = entry.raw["metadata"], get_object(entry.raw, "status")
    previous: Json = next((item for item in get_list(reported, "conditions") if item["type"] == "Ready"), {})
    reason, message = _describe_condition(entry)
    ready = str(not entry.error)
    now = get_timestamp()
    condition = {
        "type": "Ready",
        "status": ready,
        "reason": reason,
        "message": message[:MAX_MESSAGE_LENGTH],
        "observedGeneration": metadata["generation"],
        "lastTransitionTime": previous.get("lastTransitionTime", now) if previous.get("status") == ready else now,
    }
    ceilings = {
        "ceilings": [item.ceiling.name for item in entry.ceilings if item.ceiling] or None,
        "ceilingEffects": [item[:MAX_MESSAGE_LENGTH] for item in entry.effects[:_MAX_EFFECTS]] or None,
        "auditModeForbidden": entry.is_audit_mode_forbidden or None,
    }
    if condition == previous and all(reported.get(field) == value for field, value in ceilings.items()):
        return
    rules = len(get_rule_specs(entry.spec)) if entry.spec else 0
    conditions = [condition, *(item for item in get_list(reported, "conditions") if item is not previous)]
    status = {"conditions": conditions, "observedGeneration": metadata["generation"], "rules": rules, **ceilings}
    patch = {"metadata": {"resourceVersion": metadata["resourceVersion"]}, "status": status}
    await api.call("PATCH", f"{get_policy_path(*get_policy_key(entry.raw))}/status", patch)
    if condition != previous:
        warning = bool(entry.locked or entry.warnings or entry.effects)
        subject = {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata}
        await post_event(api, "outgate-operator", subject, reason, message, warning=warning)


def _describe_condition(entry: PolicyEntry) -> tuple[str, str]:
    if entry.error:
        return entry.error_reason, f"Its pods are denied everything: {entry.error}"
    if entry.locked:
        return "Locked", "Its pods are denied everything until it is unlocked."
    served = f"Generation {entry.raw['metadata']['generation']} is served."
    return "Compiled", " ".join((served, *(f"{item}." for item in entry.effects), *entry.warnings))
