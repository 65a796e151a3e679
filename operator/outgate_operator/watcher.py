"""Synchronization of the caches with the API server.

A watch can stall without an error, or miss a deletion. Each watch therefore lasts only `resync_seconds`, and between
watches the cache's revisions are compared with a list request.
"""

import asyncio
import logging
from typing import Any

from outgate_kubernetes.client import ApiError
from outgate_operator import metrics
from outgate_operator.api import CEILINGS_PATH, NAMESPACES_PATH, POLICIES_PATH, PRESETS_PATH, InClusterClient
from outgate_operator.pods.pod_spec import get_list
from outgate_operator.policy_cache import PolicyCache
from outgate_operator.resource_cache import ResourceCache, get_revision

log = logging.getLogger(__name__)


async def watch_resources(api: InClusterClient, cache: PolicyCache, resync_seconds: int) -> None:
    async with asyncio.TaskGroup() as group:
        group.create_task(_watch_resource(api, CEILINGS_PATH, cache.ceilings, resync_seconds))
        group.create_task(_watch_resource(api, NAMESPACES_PATH, cache.namespaces, resync_seconds))
        group.create_task(_watch_resource(api, PRESETS_PATH, cache.presets, resync_seconds))
        # Load these first, or a policy's status would briefly report no ceilings, or a missing preset.
        while not cache.has_fresh_dependencies:
            await asyncio.sleep(0.05)
        await _watch_resource(api, POLICIES_PATH, cache, resync_seconds)


async def _watch_resource(
    api: InClusterClient, path: str, cache: PolicyCache | ResourceCache[Any], resync_seconds: int
) -> None:
    while True:
        try:
            await _resync_cache(api, path, cache)
            async for event_type, raw in api.watch(path, cache.revision, resync_seconds):
                if event_type == "DELETED":
                    cache.delete_object(raw)
                else:
                    cache.update_object(raw)
        except ApiError as error:
            log.warning("Cannot watch %s: %s", path.rpartition("/")[2], error)
            await asyncio.sleep(1)


async def _resync_cache(api: InClusterClient, path: str, cache: PolicyCache | ResourceCache[Any]) -> None:
    listing = await api.list_objects(path, only_metadata=True)
    if not cache.matches_revisions(get_list(listing, "items")):
        listing = await api.list_objects(path, only_metadata=False)
        cache.replace_all(listing["items"], get_revision(listing))
    cache.mark_fresh(get_revision(listing))
    if path == POLICIES_PATH:
        metrics.CONFIRMED.set_to_current_time()


async def has_current_ceilings(api: InClusterClient, cache: PolicyCache, namespace: str) -> bool:
    """Return whether the cached ceilings, presets and labels of `namespace` are current. Raise `ApiError`.

    A policy's revision does not change with those, so a reconnecting sidecar could not detect that this replica
    has older ones than the previous one.
    """
    for path, resources in ((CEILINGS_PATH, cache.ceilings), (PRESETS_PATH, cache.presets)):
        if not resources.matches_revisions(get_list(await api.list_objects(path, only_metadata=True), "items")):
            return False
    if not cache.ceilings.values:
        return True
    current = await api.call("GET", f"{NAMESPACES_PATH}/{namespace}")
    cached = cache.namespaces.objects.get(namespace)
    return cached is not None and get_revision(cached) >= get_revision(current)
