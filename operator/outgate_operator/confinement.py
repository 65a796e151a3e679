"""Finds pods that belong to a policy and have no sidecar, and reports them in the policy's status and in Events.

Admission cannot refuse a pod that starts before its policy or before Outgate, as under a GitOps tool that applies both
at once. Watching every pod would cost far more than this rare case is worth, so a namespace is listed when one of its
policies changes, and then at growing intervals. A replica writes only what it has just listed, so that two replicas
never overwrite each other with older results.
"""

import asyncio
import logging
import time
from collections import defaultdict

from yarl import URL

from outgate.loader.documents import API_VERSION
from outgate.model.spec import KIND
from outgate_kubernetes.client import ApiError
from outgate_operator import metrics
from outgate_operator.api import NAMESPACES_PATH, InClusterClient, get_policy_path
from outgate_operator.events import MAX_MESSAGE_LENGTH, get_timestamp, post_event
from outgate_operator.pods.pod_spec import Json, get_list, get_object
from outgate_operator.pods.unconfined import RUNNING_SELECTOR, UnconfinedPod, select_policy_pods, summarize_unconfined
from outgate_operator.policy_cache import PolicyCache, get_policy_key

log = logging.getLogger(__name__)

CONDITION_TYPE = "Confined"
MAX_SCAN_INTERVAL_SECONDS = 300
"""Limit: Time between two searches of a namespace for pods without a sidecar. An edit of a policy starts one."""
MAX_LISTED_PODS = 20
"""Limit: Names in a policy's `status.unconfinedPods`. The rest are counted."""
_PAGE_SIZE = 200


class ConfinementMonitor:
    def __init__(self, api: InClusterClient, cache: PolicyCache, min_interval_seconds: float) -> None:
        self._api, self._cache, self._min_interval_seconds = api, cache, min_interval_seconds
        # For each namespace, the start of its last scan and the interval until the next.
        self._schedule: dict[str, tuple[float, float]] = {}

    async def run(self) -> None:
        while True:
            await asyncio.sleep(min(2, self._min_interval_seconds / 2))
            policies: dict[str, list[Json]] = defaultdict(list)
            metrics.UNCONFINED_PODS.clear()
            for key, entry in self._cache.entries.items():
                policies[key[0]].append(entry.raw)
                if pod_count := get_object(entry.raw, "status").get("unconfinedPodCount"):
                    metrics.UNCONFINED_PODS.labels(*key).set(pod_count)
            self._schedule = {name: times for name, times in self._schedule.items() if name in policies}
            for namespace, namespace_policies in policies.items() if self._cache.is_fresh else ():
                await self._scan_if_due(namespace, namespace_policies)

    async def _scan_if_due(self, namespace: str, policies: list[Json]) -> None:
        start_time, interval_seconds = self._schedule.get(namespace, (0.0, 0.0))
        if not all(map(_is_reported_confined, policies)):
            interval_seconds = self._min_interval_seconds / 2
            is_due = time.monotonic() >= start_time + self._min_interval_seconds
        else:
            is_due = time.monotonic() >= start_time + interval_seconds
        if not is_due:
            return
        interval_seconds = min(max(2 * interval_seconds, self._min_interval_seconds), MAX_SCAN_INTERVAL_SECONDS)
        self._schedule[namespace] = time.monotonic(), interval_seconds
        try:
            pods = await self._list_unconfined_pods(namespace)
            for policy in policies:
                if entry := self._cache.entries.get(get_policy_key(policy)):
                    await self._report_status(entry.raw, select_policy_pods(entry.raw, pods))
        except ApiError as error:
            self._schedule[namespace] = 0.0 if error.status == 409 else time.monotonic(), self._min_interval_seconds
            if error.status not in (404, 409):
                log.warning("Cannot search %s for pods without a sidecar: %s", namespace, error)

    async def _list_unconfined_pods(self, namespace: str) -> list[UnconfinedPod]:
        url = URL(f"{NAMESPACES_PATH}/{namespace}/pods").with_query(fieldSelector=RUNNING_SELECTOR, limit=_PAGE_SIZE)
        pods: list[UnconfinedPod] = []
        while True:
            page = await self._api.call("GET", str(url))
            pods += summarize_unconfined(get_list(page, "items"))
            if not (token := page["metadata"].get("continue")):
                return pods
            url = url.update_query({"continue": token})

    async def _report_status(self, policy: Json, names: list[str]) -> None:
        metadata, reported, previous = policy["metadata"], get_object(policy, "status"), _get_condition(policy)
        message = (
            f"These pods have no sidecar, so no rule or lock applies to them. Delete them ({len(names)}): "
            f"{', '.join(names[:MAX_LISTED_PODS])}"
            if names
            else "Every pod of the policy has the sidecar."
        )
        condition = {
            "type": CONDITION_TYPE,
            "status": str(not names),
            "reason": "UnconfinedPods" if names else "AllInjected",
            "message": message[:MAX_MESSAGE_LENGTH],
            "observedGeneration": metadata["generation"],
            "lastTransitionTime": (
                previous.get("lastTransitionTime") if previous.get("status") == str(not names) else get_timestamp()
            ),
        }
        if condition == previous:
            return
        status = {
            "conditions": [*(item for item in get_list(reported, "conditions") if item is not previous), condition],
            "unconfinedPods": names[:MAX_LISTED_PODS] or None,
            "unconfinedPodCount": len(names) or None,
        }
        patch = {"metadata": {"resourceVersion": metadata["resourceVersion"]}, "status": status}
        await self._api.call("PATCH", f"{get_policy_path(*get_policy_key(policy))}/status", patch)
        if names or previous.get("status") == "False":
            subject = {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata}
            await post_event(self._api, "outgate-operator", subject, condition["reason"], message, warning=bool(names))


def _get_condition(policy: Json) -> Json:
    conditions = get_list(get_object(policy, "status"), "conditions")
    return next((condition for condition in conditions if condition["type"] == CONDITION_TYPE), {})


def _is_reported_confined(policy: Json) -> bool:
    condition = _get_condition(policy)
    return (condition.get("status"), condition.get("observedGeneration")) == ("True", policy["metadata"]["generation"])
