"""Certificate renewal, and maintenance of `caBundle` in the webhook configurations.

Every replica runs this loop, and a write that conflicts is retried. Deleting the CA's Secret starts a CA rotation in
three phases: the new CA is added to the bundle, then used for certificates, and then the old CA is removed. Each phase
lasts long enough for every replica to observe it. With cert-manager, the certificates and their CA are read from its
Secrets instead of being issued here.
"""

import asyncio
import logging
import ssl
import tempfile
from base64 import b64decode, b64encode
from collections.abc import Callable, Mapping
from datetime import timedelta

from outgate.model.base import parse_duration
from outgate_kubernetes.client import ApiError
from outgate_operator import metrics
from outgate_operator.api import InClusterClient
from outgate_operator.certificates import CertificateKeyPair, create_ca, issue_certificate
from outgate_operator.config import OperatorConfig
from outgate_operator.pods.pod_spec import Json, get_object

log = logging.getLogger(__name__)

CA_SECRET = "outgate-ca"
REVIEW_SECRET = "outgate-review-tls"
OPERATOR_SECRET = "outgate-operator-tls"
_WEBHOOK_PATHS = [
    f"/apis/admissionregistration.k8s.io/v1/{kind}webhookconfigurations/outgate" for kind in ("mutating", "validating")
]
# The kubelet takes up to two minutes to update a mounted Secret, so review's certificate cannot be short-lived.
_REVIEW_LIFETIME = timedelta(days=90)
_KUBELET_DELAY = timedelta(minutes=5)


class CertificateRotator:
    """Renews the certificates periodically.

    `tls_context` serves this replica's certificate. A self-issued key is never stored in a Secret. `ca_bundle` holds
    the PEM CAs that clients must trust.
    """

    def __init__(
        self,
        api: InClusterClient,
        config: OperatorConfig,
        interval_seconds: float,
        on_bundle_change: Callable[[], None],
    ) -> None:
        install, lifetime = config.install, parse_duration(config.certificate_lifetime)
        self.tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.ca_bundle = ""
        self._api, self._install, self._on_bundle_change = api, install, on_bundle_change
        self._reconcile = self._load_from_cert_manager if config.cert_manager else self._issue_certificates
        self._lifetime = timedelta(seconds=lifetime)
        self._interval = timedelta(seconds=min(interval_seconds, lifetime / 6))
        self._secrets_path = f"/api/v1/namespaces/{install.namespace}/secrets"
        self._serving_pair: CertificateKeyPair | None = None

    @property
    def is_ready(self) -> bool:
        return self._serving_pair is not None

    async def run(self) -> None:
        while True:
            try:
                await self._reconcile()
            except (ApiError, ValueError) as error:
                if getattr(error, "status", 0) != 409:
                    log.warning("Cannot renew the certificates: %s", error)
                await asyncio.sleep(0.5)
            else:
                await asyncio.sleep(self._interval.total_seconds() if self.is_ready else 0.5)

    async def _load_from_cert_manager(self) -> None:
        operator, review = [
            await self._api.call("GET", f"{self._secrets_path}/{n}") for n in (OPERATOR_SECRET, REVIEW_SECRET)
        ]
        if not all(get_object(item, "data").get("ca.crt") for item in (operator, review)):
            raise ValueError(
                "cert-manager's Secrets have no ca.crt; use an issuer that does, such as a CA or Vault issuer"
            )
        cas = dict.fromkeys(b64decode(item["data"]["ca.crt"]).strip() + b"\n" for item in (operator, review))
        pairs = {"operator": _load_key_pair(operator), "review": _load_key_pair(review)}
        await self._publish_cas(list(cas), min(item.time_since_not_before for item in pairs.values()))
        # Running sidecars must receive a new CA on the feed before a certificate from it is served.
        is_propagated = (
            self.ca_bundle == "".join(ca.decode() for ca in cas)
            or pairs["operator"].time_since_not_before > 2 * self._interval
        )
        if is_propagated and (
            self._serving_pair is None or self._serving_pair.certificate != pairs["operator"].certificate
        ):
            self._install_certificate(pairs["operator"], b64decode(operator["data"]["tls.crt"]))
        _report_expiry(pairs)

    async def _issue_certificates(self) -> None:
        if secret := await self._api.get_or_none(f"{self._secrets_path}/{CA_SECRET}"):
            ca = _load_key_pair(secret)
        else:
            ca = await self._store_secret(CA_SECRET, create_ca(), None)
        await self._publish_cas([ca.pem], ca.age)
        is_propagated = ca.age > 2 * self._interval
        names = self._install.get_dns_names("operator")
        # During a CA rotation a starting replica waits, so that the running replicas can send the new CA to sidecars.
        is_initial = self._serving_pair is None and self.ca_bundle == ca.pem.decode()
        if is_initial or (is_propagated and not (self._serving_pair and self._serving_pair.is_current(ca, names))):
            operator_pair = issue_certificate(ca, names, self._lifetime)
            self._install_certificate(operator_pair, operator_pair.pem)

        names = self._install.get_dns_names("review")
        secret = await self._api.get_or_none(f"{self._secrets_path}/{REVIEW_SECRET}")
        review = secret and _load_key_pair(secret)
        if not review or (is_propagated and not review.is_current(ca, names)):
            review = await self._store_secret(REVIEW_SECRET, issue_certificate(ca, names, _REVIEW_LIFETIME), secret)
        _report_expiry({"ca": ca, "review": review, "operator": self._serving_pair})

    async def _publish_cas(self, cas: list[bytes], age: timedelta) -> None:
        """Write `cas` to each `caBundle`. Previous CAs are retained until `age` exceeds the propagation delay."""
        for path in _WEBHOOK_PATHS:
            bundle = await self._write_bundle(path, cas, age < _KUBELET_DELAY + 4 * self._interval)
        if bundle != self.ca_bundle:
            self.ca_bundle = bundle
            self._on_bundle_change()

    async def _write_bundle(self, path: str, cas: list[bytes], keep_previous: bool) -> str:
        configuration = await self._api.call("GET", path)
        bundles = [b64decode(hook["clientConfig"].get("caBundle", "")) for hook in configuration["webhooks"]]
        previous = max(bundles, key=len) if keep_previous else b""
        for ca in cas:
            previous = previous.replace(ca, b"")
        bundle = b"".join(cas) + previous
        if set(bundles) != {bundle}:
            client_config = {"caBundle": b64encode(bundle).decode()}
            patch = {
                "metadata": {"resourceVersion": configuration["metadata"]["resourceVersion"]},
                "webhooks": [
                    {"name": hook["name"], "clientConfig": client_config} for hook in configuration["webhooks"]
                ],
            }
            await self._api.call("PATCH", path, patch, patch_type="strategic-merge")
        return bundle.decode()

    def _install_certificate(self, pair: CertificateKeyPair, chain: bytes) -> None:
        """Use `chain` and the key of `pair` for new TLS handshakes. Listeners and open connections are unaffected."""
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(chain + b"\n" + pair.key_pem)
            self.tls_context.load_cert_chain(file.name)
        self._serving_pair = pair
        log.info("Serving a certificate that expires at %s", pair.certificate.not_valid_after_utc)

    async def _store_secret(
        self, name: str, pair: CertificateKeyPair, existing_secret: Json | None
    ) -> CertificateKeyPair:
        data = {"tls.crt": b64encode(pair.pem).decode(), "tls.key": b64encode(pair.key_pem).decode()}
        if existing_secret:
            await self._api.call("PUT", f"{self._secrets_path}/{name}", existing_secret | {"data": data})
        else:
            metadata = {"name": name, "labels": {"app.kubernetes.io/part-of": "outgate"}}
            await self._api.call(
                "POST", self._secrets_path, {"metadata": metadata, "type": "kubernetes.io/tls", "data": data}
            )
        return pair


def _report_expiry(pairs: Mapping[str, CertificateKeyPair | None]) -> None:
    for owner, pair in pairs.items():
        if pair:
            metrics.EXPIRY.labels(owner).set(pair.certificate.not_valid_after_utc.timestamp())


def _load_key_pair(secret: Json) -> CertificateKeyPair:
    try:
        return CertificateKeyPair.load(*(b64decode(secret["data"][key]) for key in ("tls.crt", "tls.key")))
    except (KeyError, ValueError) as error:
        raise ValueError(f"the Secret {secret['metadata']['name']} is damaged ({error}); delete it") from None
