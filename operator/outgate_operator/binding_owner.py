"""Makes the AgentPolicy CRD the owner of the admission policy binding that takes policies as its parameters.

The binding outlives `helm uninstall`, so that a policy's service account still cannot run an unconfined pod. Without
the CRD it would refuse every pod in the cluster, so the garbage collector must delete it with the CRD. Helm cannot set
that owner reference, which needs the CRD's uid.
"""

import asyncio
import logging

from outgate.model.spec import GROUP, PLURAL
from outgate_kubernetes.client import ApiError
from outgate_operator.api import InClusterClient

log = logging.getLogger(__name__)

BINDING_PATH = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings/outgate-accounts"
_CRD_API_VERSION = "apiextensions.k8s.io/v1"


async def maintain_binding_owner(api: InClusterClient, interval_seconds: float) -> None:
    while True:
        try:
            binding = await api.get_or_none(BINDING_PATH)
            if binding and not binding["metadata"].get("ownerReferences"):
                crd = await api.call("GET", f"/apis/{_CRD_API_VERSION}/customresourcedefinitions/{PLURAL}.{GROUP}")
                owner = {"apiVersion": _CRD_API_VERSION, "kind": crd["kind"]}
                owner |= {field: crd["metadata"][field] for field in ("name", "uid")}
                await api.call("PATCH", BINDING_PATH, {"metadata": {"ownerReferences": [owner]}})
        except ApiError as error:
            log.warning("Cannot set the owner of the binding outgate-accounts: %s", error)
        await asyncio.sleep(interval_seconds)
