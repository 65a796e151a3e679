"""The in-cluster Kubernetes client, and the API paths of the watched resources."""

import os
from pathlib import Path

from yarl import URL

from outgate.model.ceiling import CEILING_PLURAL
from outgate.model.preset import PRESET_PLURAL
from outgate.model.spec import GROUP, PLURAL, VERSION
from outgate_kubernetes.client import Json, KubernetesClient

SERVICE_ACCOUNT_DIR = "/var/run/secrets/kubernetes.io/serviceaccount"

POLICIES_PATH = f"/apis/{GROUP}/{VERSION}/{PLURAL}"
CEILINGS_PATH = f"/apis/{GROUP}/{VERSION}/{CEILING_PLURAL}"
PRESETS_PATH = f"/apis/{GROUP}/{VERSION}/{PRESET_PLURAL}"
NAMESPACES_PATH = "/api/v1/namespaces"

_TIMEOUT_SECONDS = 8
"""Limit: One request from the operator to the API server. Beyond it, the request fails as if the server were down."""


def get_policy_path(namespace: str, name: str) -> str:
    return f"/apis/{GROUP}/{VERSION}/namespaces/{namespace}/{PLURAL}/{name}"


class InClusterClient(KubernetesClient):
    def __init__(self, account_dir: Path) -> None:
        host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
        url = str(URL.build(scheme="https", host=host, port=int(port)))
        super().__init__(
            url, account_dir / "ca.crt", account_dir / "token", timeout=_TIMEOUT_SECONDS, max_connections=32
        )

    async def list_objects(self, path: str, *, only_metadata: bool) -> Json:
        """List the objects at `path` with a quorum read, which is never stale."""
        accept = ";as=PartialObjectMetadataList;g=meta.k8s.io;v=v1" if only_metadata else ""
        return await self.call("GET", path, accept=accept)
