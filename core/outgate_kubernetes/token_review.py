"""Authentication of a sidecar's projected service account token through the TokenReview API."""

import re
from typing import NamedTuple

from outgate_kubernetes.client import KubernetesClient

_SERVICE_ACCOUNT = re.compile(r"system:serviceaccount:([^:]+):([^:]+)")
_POD_CLAIMS = ("authentication.kubernetes.io/pod-name", "authentication.kubernetes.io/pod-uid")


class InvalidTokenError(Exception):
    pass


class BoundPod(NamedTuple):
    namespace: str
    service_account: str
    name: str
    uid: str


async def review_token(client: KubernetesClient, token: str, audience: str) -> BoundPod:
    """Return the pod that `token` is bound to. Raise `InvalidTokenError`, or `ApiError` if the request fails."""
    status = {}
    if token and token.isascii():
        request = {"spec": {"token": token, "audiences": [audience]}}
        status = (await client.call("POST", "/apis/authentication.k8s.io/v1/tokenreviews", request)).get("status", {})
    # An authenticator that does not support audiences accepts the token, and leaves `audience` out of the response.
    if not status.get("authenticated") or audience not in status.get("audiences", ()):
        raise InvalidTokenError(f"the API server does not accept the token for {audience}")
    user = status["user"]
    name, uid = (user.get("extra", {}).get(claim, [""])[0] for claim in _POD_CLAIMS)
    if not (name and uid and (account := _SERVICE_ACCOUNT.fullmatch(user["username"]))):
        raise InvalidTokenError("the token is not bound to a pod")
    return BoundPod(account[1], account[2], name, uid)
