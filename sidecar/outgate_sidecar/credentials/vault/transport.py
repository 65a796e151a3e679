"""Blocking calls of hvac's client. This is the only module that loads hvac, and only worker threads import it."""

import ssl
from collections.abc import Callable
from functools import cache
from typing import Any
from urllib.parse import unquote

import hvac
import requests
from hvac.adapters import RawAdapter
from requests.adapters import HTTPAdapter

from outgate.secret import Secret
from outgate.tls import create_client_context
from outgate_sidecar.credentials.backend import VaultUnreachableError

CONNECT_TIMEOUT_SECONDS = 2
"""Limit: Connecting to Vault. Beyond it, Vault is treated as unreachable."""


class _SslContextAdapter(HTTPAdapter):
    """Verifies with the CAs of `context` only. requests itself accepts only a CA file, or adds the public CAs."""

    def __init__(self, context: ssl.SSLContext) -> None:
        self._context = context
        super().__init__()

    def init_poolmanager(self, *args: Any, **kwargs: Any) -> None:
        super().init_poolmanager(*args, **kwargs, ssl_context=self._context)

    def cert_verify(self, conn: Any, url: Any, verify: Any, cert: Any) -> None:
        pass


class VaultTransport:
    def __init__(self, address: str, ca_pem: str | None) -> None:
        self._session = requests.Session()
        self._session.trust_env = False
        if address.lower().startswith("https:"):
            try:
                self._session.mount("https://", _SslContextAdapter(create_client_context(ca_pem=ca_pem)))
            except ssl.SSLError, TypeError:
                raise VaultUnreachableError("The CA given for Vault is not a PEM certificate.") from None
        self._address = address
        # The seal is checked every second, and constructing a client is a large part of that work.
        self._get_anonymous_client = cache(self._create_client)

    def send(
        self, request: Callable[[hvac.Client], Any], token: Secret | None, namespace: str | None, timeout_seconds: float
    ) -> tuple[str, int, bytes]:
        """Return the path below /v1/ that `request` called, and the response's status and body.

        A client holds one token and one namespace, so a call with either has its own, on the shared session. `token`
        and `cert` are never None, since hvac would then read VAULT_TOKEN, ~/.vault-token and VAULT_CLIENT_CERT. A
        redirect is not followed, since it would carry the token to another host.
        """
        is_anonymous = token is None and namespace is None
        client = (self._get_anonymous_client if is_anonymous else self._create_client)(
            token, namespace, timeout_seconds
        )
        try:
            response: requests.Response = request(client)
        # The messages of these errors can quote a header.
        except requests.exceptions.SSLError:
            raise VaultUnreachableError(
                "Vault's certificate is not trusted, or TLS failed: check its address and CA."
            ) from None
        except requests.Timeout:
            raise VaultUnreachableError("The request to Vault timed out.") from None
        except (requests.RequestException, ValueError) as error:
            raise VaultUnreachableError(f"Vault cannot be reached ({type(error).__name__}).") from None
        return unquote(response.request.path_url.partition("/v1/")[2]), response.status_code, response.content

    def _create_client(self, token: Secret | None, namespace: str | None, timeout_seconds: float) -> hvac.Client:
        return hvac.Client(
            self._address,
            token=token.reveal().decode("latin-1") if token else "",
            cert=(),  # type: ignore[arg-type]
            namespace=namespace,
            timeout=(CONNECT_TIMEOUT_SECONDS, timeout_seconds),  # type: ignore[arg-type]
            session=self._session,
            adapter=RawAdapter,
            allow_redirects=False,
            ignore_exceptions=True,
        )

    def close(self) -> None:
        self._session.close()
