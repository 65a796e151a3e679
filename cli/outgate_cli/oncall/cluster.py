"""Access to review through the API server's service proxy. Review never receives the user's Kubernetes credential."""

import base64
import secrets

import click
import msgspec
import urllib3
import yaml
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding
from kubernetes import client, config
from kubernetes.client.rest import RESTResponse

from outgate.escaping import escape_control_characters
from outgate.tls import create_client_context
from outgate_cli.oncall.client import Transport, decode_response
from outgate_review.auth import LOGIN_SIGNER, TICKET_HEADER, get_login_request_name
from outgate_review.schemas import LoginProof, TicketResponse

_CSR_PATH = "/apis/certificates.k8s.io/v1/certificatesigningrequests"
_HINTS = {
    401: "Check that `kubectl auth whoami` works.",
    403: "Ask an admin to add you to the chart's value review.users.",
    404: "If Outgate is installed in another namespace, pass --review-namespace.",
    503: "Check that the Deployment outgate-review is ready.",
}


class _Status(msgspec.Struct, tag_field="kind", tag="Status"):
    message: str


class ClusterClient:
    def __init__(
        self, kubeconfig: str | None, context: str | None, namespace: str, user: str | None, groups: tuple[str, ...]
    ) -> None:
        try:
            self.client = config.new_client_from_config(kubeconfig, context)
        except (config.ConfigException, yaml.YAMLError, TypeError, ValueError) as error:
            raise click.ClickException(
                f"cannot use the kubeconfig: {error}\nPass --kubeconfig FILE, or --state DIR for a local run."
            ) from None
        pool_options = self.client.rest_client.pool_manager.connection_pool_kw
        # Disable retries and redirects: a request may be a vote, and it carries a credential.
        pool_options["retries"] = False
        if (settings := self.client.configuration).verify_ssl:
            pool_options["ssl_context"] = create_client_context(ca_file=settings.ssl_ca_cert)
        self._proxy_path = f"/api/v1/namespaces/{namespace}/services/https:outgate-review:https/proxy"
        self._headers = urllib3.HTTPHeaderDict({"Content-Type": "application/json"})
        self._headers.extend([("Impersonate-User", user)] if user else [])
        self._headers.extend([("Impersonate-Group", group) for group in groups])

    def log_in(self) -> Transport:
        """Obtain a ticket, and return a transport that sends it.

        The API server writes the authenticated user into each CertificateSigningRequest. The request's name is derived
        from `secret`, so presenting `secret` to review proves that this process is that user.
        """
        secret = secrets.token_hex(32)
        csr = x509.CertificateSigningRequestBuilder(x509.Name([])).sign(Ed25519PrivateKey.generate(), None)
        pem = base64.b64encode(csr.public_bytes(Encoding.PEM)).decode()
        spec = {"signerName": LOGIN_SIGNER, "usages": ["digital signature"], "request": pem}
        self._call_api("POST", _CSR_PATH, {"metadata": {"name": get_login_request_name(secret)}, "spec": spec})
        response = self._call_review("POST", "/v1/tickets", msgspec.json.encode(LoginProof(secret=secret)))
        self._headers[TICKET_HEADER] = decode_response(*response, TicketResponse).ticket
        return self._call_review

    def _call_review(self, method: str, path: str, body: bytes | None) -> tuple[int, bytes]:
        return self._call_api(method, self._proxy_path + path, msgspec.json.decode(body) if body else None)

    def request(self, method: str, path: str, body: object) -> RESTResponse:
        """Send `body` as JSON, and read the whole response."""
        _, url, authorization, *_ = self.client.param_serialize(method, path, auth_settings=["BearerToken"])
        try:
            # Impersonate-Group may be repeated, which the plain dict of `param_serialize` cannot hold.
            response: RESTResponse = self.client.call_api(
                method, url, self._headers | authorization, body, _request_timeout=30
            )
            response.read()
        except (urllib3.exceptions.HTTPError, client.ApiException) as error:
            host = self.client.configuration.host
            raise click.ClickException(f"cannot reach the API server at {host}: {error}") from None
        return response

    def _call_api(self, method: str, path: str, body: object) -> tuple[int, bytes]:
        response = self.request(method, path, body)
        if response.status >= 400 and response.headers.get("Content-Type") == "application/json":
            message = escape_control_characters(decode_response(200, response.read(), _Status).message)
            raise click.ClickException(f"the API server says: {message}\n{_HINTS.get(response.status, '')}".strip())
        return response.status, response.read()
