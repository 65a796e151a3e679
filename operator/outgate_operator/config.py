"""The operator's configuration file, which the chart renders."""

from typing import Any, Literal

import msgspec

from outgate import __version__
from outgate.model.base import Duration, Model
from outgate.protocols.http.rule import is_certificate


class VaultEndpoint(Model, frozen=True):
    address: str = ""
    ca: str = ""


class OtlpEndpoint(Model, frozen=True):
    url: str = ""
    ca: str = ""


def _create_default_resources() -> dict[str, Any]:
    return {"requests": {"cpu": "50m", "memory": "64Mi"}, "limits": {"cpu": "1", "memory": "512Mi"}}


class InstallConfig(Model, frozen=True):
    """The installation settings that injection depends on. The defaults equal the chart's."""

    namespace: str = "outgate-system"
    cluster_domain: str = "cluster.local"
    image: str = f"outgate:{__version__}"
    image_pull_policy: str = "IfNotPresent"
    image_pull_secrets: tuple[str, ...] = ()
    capture: Literal["init", "node"] = "init"
    probe_sources: tuple[str, ...] = ()
    sidecar_resources: dict[str, Any] = msgspec.field(default_factory=_create_default_resources)
    vault: VaultEndpoint = VaultEndpoint()
    otlp: OtlpEndpoint = OtlpEndpoint()
    upstream_proxy: str = ""
    upstream_ca: str = msgspec.field(default="", name="upstreamCA")
    no_proxy: tuple[str, ...] = ()
    scrape_annotations: bool = True

    def __post_init__(self) -> None:
        if self.upstream_ca and not is_certificate(self.upstream_ca):
            raise ValueError("upstreamCA: this is not a certificate; give a PEM file with --set-file")

    def get_dns_names(self, service: str) -> list[str]:
        """Return the DNS names of the Service `outgate-{service}`, the fully qualified name first."""
        short_name = f"outgate-{service}.{self.namespace}.svc"
        return [f"{short_name}.{self.cluster_domain}", short_name]


class OperatorPorts(Model, frozen=True):
    admission: int = 9443
    feed: int = 8443
    metrics: int = 9090


class OperatorConfig(Model, frozen=True):
    install: InstallConfig = InstallConfig()
    ports: OperatorPorts = OperatorPorts()
    listen: str | None = None
    lease: Duration = "15m"
    resync: Duration = "15s"
    certificate_lifetime: Duration = "30d"
    cert_manager: bool = False
    # A directory that contains the files `username` and `password`.
    proxy_login_dir: str = ""
