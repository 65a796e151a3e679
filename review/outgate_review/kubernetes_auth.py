"""Authentication and authorization by the API server: TokenReview for sidecars, and RBAC for users."""

import asyncio
import base64
import logging
import time
from datetime import datetime
from pathlib import Path

from outgate.escaping import escape_control_characters
from outgate.model.spec import GROUP, PLURAL, VERSION
from outgate.pod import POLICY_LABEL, REVIEW_AUDIENCE
from outgate_kubernetes.client import ApiError, Json, KubernetesClient
from outgate_kubernetes.token_review import InvalidTokenError, review_token
from outgate_review.auth import LOGIN_SIGNER, TICKET_TTL_SECONDS, AuthenticatedPod, Permission, get_login_request_name
from outgate_review.config import KubernetesConfig, SecretName
from outgate_review.errors import ErrorReason, RequestError, StartupError
from outgate_review.keys import generate_key
from outgate_review.schemas import UnconfinedPods, User, Workload

log = logging.getLogger(__name__)

PERMISSION_CACHE_SECONDS = 10
"""Limit: The time for which review caches an RBAC permission to `get`. Other verbs are checked on every request."""
_UNCONFINED_CACHE_SECONDS = 3
_UNCONFINED_TIMEOUT_SECONDS = 2


class KubernetesAuthProvider:
    def __init__(self, settings: KubernetesConfig) -> None:
        self._client = KubernetesClient(
            settings.url, Path(settings.ca_file), Path(settings.token_file), timeout=5, max_connections=100
        )
        self._permission_cache: dict[tuple[User, Permission, str], bool] = {}
        self._cache_expiry = 0.0
        self._unconfined_pods: list[UnconfinedPods] = []
        self._unconfined_expiry = 0.0
        # Unauthenticated clients can trigger these two calls, so they must not exhaust the connection pool.
        self._token_reviews = asyncio.Semaphore(32)
        self._logins = asyncio.Semaphore(16)

    async def aclose(self) -> None:
        await self._client.close()

    async def authenticate_pod(self, token: str) -> AuthenticatedPod:
        try:
            async with self._token_reviews:
                namespace, account, name, uid = await review_token(self._client, token, REVIEW_AUDIENCE)
        except InvalidTokenError as error:
            raise RequestError(ErrorReason.UNAUTHENTICATED, str(error)) from None
        except ApiError as error:
            raise _report_unavailable(error) from None
        pod = await self._get_pod(namespace, name, uid)
        if not (policy := pod["metadata"].get("labels", {}).get(POLICY_LABEL)):
            raise RequestError(ErrorReason.FORBIDDEN, f"the pod has no label {POLICY_LABEL}")
        owner = next(
            (reference for reference in pod["metadata"].get("ownerReferences", ()) if reference.get("controller")), None
        )
        workload = Workload(
            namespace=namespace,
            pod=name,
            service_account=account,
            policy=policy,
            owner=escape_control_characters(f"{owner['kind']}/{owner['name']}") if owner else "",
            images=_extract_images(pod),
        )
        in_job = owner and owner["kind"] == "Job" and owner["apiVersion"].startswith("batch/")
        return AuthenticatedPod(
            uid, f"{namespace}/{escape_control_characters(owner['uid'])}" if owner and in_job else uid, workload
        )

    async def get_images(self, session: str, workload: Workload) -> tuple[str, ...]:
        return _extract_images(await self._get_pod(workload.namespace, workload.pod, session))

    async def is_pod_terminated(self, session: str, workload: Workload) -> bool:
        pod = await self._call_api("GET", f"/api/v1/namespaces/{workload.namespace}/pods/{workload.pod}")
        if not pod or pod["metadata"]["uid"] != session:
            return True
        return pod.get("status", {}).get("phase") in ("Succeeded", "Failed")

    async def list_unconfined_pods(self) -> list[UnconfinedPods]:
        """A lock must succeed without this list, so a failure returns the previous one."""
        if time.monotonic() >= self._unconfined_expiry:
            try:
                async with asyncio.timeout(_UNCONFINED_TIMEOUT_SECONDS):
                    listing = await self._client.get_or_none(f"/apis/{GROUP}/{VERSION}/{PLURAL}?resourceVersion=0")
                self._unconfined_pods = [
                    UnconfinedPods(
                        namespace=policy["metadata"]["namespace"],
                        policy=policy["metadata"]["name"],
                        count=status["unconfinedPodCount"],
                        pods=tuple(status.get("unconfinedPods", ())),
                    )
                    for policy in (listing or {}).get("items", ())
                    if (status := policy.get("status", {})).get("unconfinedPodCount")
                ]
            except (ApiError, TimeoutError) as error:
                log.warning("cannot list policies, so a lock may omit pods without a sidecar: %r", error)
            self._unconfined_expiry = time.monotonic() + _UNCONFINED_CACHE_SECONDS
        return self._unconfined_pods

    async def authenticate_user(self, secret: str) -> User:
        """The API server records the creator's identity in a CertificateSigningRequest, where it is immutable."""
        path = f"/apis/certificates.k8s.io/v1/certificatesigningrequests/{get_login_request_name(secret)}"
        async with self._logins:
            request = await self._call_api("GET", path)
        if request and request["spec"]["signerName"] == LOGIN_SIGNER:
            metadata, spec = request["metadata"], request["spec"]
            age = time.time() - datetime.fromisoformat(metadata["creationTimestamp"]).timestamp()
            if (
                await self._call_api("DELETE", path, {"preconditions": {"uid": metadata["uid"]}})
                and age < TICKET_TTL_SECONDS
            ):
                extra = tuple((name, tuple(values)) for name, values in spec.get("extra", {}).items())
                return User(
                    name=spec["username"], groups=tuple(spec.get("groups", ())), uid=spec.get("uid", ""), extra=extra
                )
        raise RequestError(ErrorReason.UNAUTHENTICATED, "the secret does not match an unexpired, unused login request")

    async def has_permission(self, user: User, permission: Permission, namespace: str) -> bool:
        if time.monotonic() > self._cache_expiry:
            self._permission_cache, self._cache_expiry = {}, time.monotonic() + PERMISSION_CACHE_SECONDS
        cache, (verb, resource) = self._permission_cache, permission.value
        if verb != "get" or (user, permission, namespace) not in cache:
            attributes = {"group": GROUP, "resource": resource, "verb": verb, "namespace": namespace}
            subject = {"user": user.name, "groups": user.groups, "uid": user.uid, "extra": dict(user.extra)}
            body = {"spec": subject | {"resourceAttributes": attributes}}
            response = await self._call_api("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", body) or {}
            cache[user, permission, namespace] = response.get("status", {}).get("allowed") is True
        return cache[user, permission, namespace]

    async def load_root_key(self, name: SecretName) -> str:
        """Return the root key, generating it if the Secret is empty. Only one replica's update succeeds."""
        path = f"/api/v1/namespaces/{name.namespace}/secrets/{name.name}"
        for _ in range(5):
            if not (secret := await self._call_api("GET", path)):
                raise StartupError(f"the Secret {name.namespace}/{name.name} does not exist; create it empty")
            if key := secret.get("data", {}).get("key"):
                return base64.b64decode(key).decode().strip()
            await self._call_api("PUT", path, secret | {"stringData": {"key": generate_key()}})
        raise StartupError(f"the Secret {name.namespace}/{name.name} still has no key after 5 updates by review")

    async def _get_pod(self, namespace: str, name: str, uid: str) -> Json:
        pod = await self._call_api("GET", f"/api/v1/namespaces/{namespace}/pods/{name}")
        if not pod or pod["metadata"]["uid"] != uid:
            raise RequestError(ErrorReason.UNAUTHENTICATED, "the token's pod no longer exists")
        return pod

    async def _call_api(self, method: str, path: str, body: Json | None = None) -> Json | None:
        """Return the response, or None for 404 and 409."""
        try:
            return await self._client.call(method, path, body)
        except ApiError as error:
            if error.status in (404, 409):
                return None
            raise _report_unavailable(error) from None


def _report_unavailable(error: ApiError) -> RequestError:
    """Log `error`, and return a refusal that does not quote it."""
    log.warning("the API server failed %s", error)
    return RequestError(ErrorReason.UNAVAILABLE, "review cannot ask the API server; try again")


def _extract_images(pod: Json) -> tuple[str, ...]:
    image_ids = {
        status["name"]: status.get("imageID", "") for status in pod.get("status", {}).get("containerStatuses", ())
    }

    def format_image(container: Json) -> str:
        digest = image_ids.get(container["name"], "").rpartition("@")[2]
        return escape_control_characters(
            f"{container['image'].partition('@')[0]}@{digest}" if digest else container["image"]
        )

    return tuple(map(format_image, pod["spec"]["containers"]))
