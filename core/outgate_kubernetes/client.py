"""A JSON client for the API server, authenticated by a service account token.

Requests use the library's `ApiClient` rather than its generated methods and models. Importing `CoreV1Api` alone takes
28 MB, and a model drops unknown fields, which a later PUT would then delete.
"""

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
from kubernetes.aio.client import ApiClient, Configuration
from kubernetes.aio.client.rest import RESTResponse
from yarl import URL

from outgate.tls import create_client_context

type Json = dict[str, Any]

# Shorter than every request timeout, so that a retry after a network partition does not reuse a dead pooled connection.
_KEEPALIVE_SECONDS = 4
# An object has at most 3 MiB, and a watch sends each on one line.
_READ_BUFFER_BYTES = 4 * 2**20


class ApiError(Exception):
    """A failed API request. `status` is the HTTP status, or 0 if there was no response."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class KubernetesClient:
    """A client with one connection pool. Requests raise `ApiError` on failure."""

    def __init__(self, url: str, ca_file: Path, token_file: Path, *, timeout: float, max_connections: int) -> None:
        self.url, self._token_file, self._timeout = url, token_file, timeout
        self.tls_context = create_client_context(ca_file=ca_file)
        self._connector = aiohttp.TCPConnector(
            ssl=self.tls_context, limit=max_connections, keepalive_timeout=_KEEPALIVE_SECONDS
        )
        # With trust_env, the library's default, HTTPS_PROXY would apply to the API server.
        session_options = {"connector": self._connector, "trust_env": False, "read_bufsize": _READ_BUFFER_BYTES}
        configuration = Configuration(
            url,
            api_key={"BearerToken": ""},
            api_key_prefix={"BearerToken": "Bearer"},
            ssl_ca_cert=str(ca_file),
            client_session_kwargs=session_options,
        )
        # The library calls this before each request, so a token that the kubelet has rotated is used at once.
        configuration.refresh_api_key_hook = self._refresh_token  # type: ignore[assignment]
        self._client = ApiClient(configuration)

    def read_token(self) -> str:
        return self._token_file.read_text().strip()

    def _refresh_token(self, configuration: Configuration) -> None:
        configuration.api_key["BearerToken"] = self.read_token()

    async def close(self) -> None:
        await self._client.close()
        await self._connector.close()

    async def call(
        self, method: str, path: str, body: Json | None = None, *, patch_type: str = "merge", accept: str = ""
    ) -> Json:
        """Send a request and return the decoded JSON response.

        `patch_type` is the format of a PATCH's `body`. `accept` holds media type parameters for the `Accept` header.
        """
        content_type = f"application/{patch_type}-patch+json" if method == "PATCH" else "application/json"
        headers = {"Content-Type": content_type, "Accept": f"application/json{accept}"}
        with _convert_errors(f"{method} {path}"):
            response = await self._send(method, path, headers, body, self._timeout)
            return msgspec.json.decode(await response.read(), type=dict[str, Any])

    async def get_or_none(self, path: str) -> Json | None:
        try:
            return await self.call("GET", path)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def watch(self, path: str, revision: int, timeout_seconds: int) -> AsyncIterator[tuple[str, Json]]:
        """Yield the type and object of each event after `revision`, for `timeout_seconds`.

        Raise `ApiError` if the server has not closed the stream 2 seconds after that.
        """
        target = URL(path).extend_query(watch="true", resourceVersion=revision, timeoutSeconds=timeout_seconds)
        with _convert_errors(f"watching {path}"):
            async with (await self._send("GET", str(target), {}, None, timeout_seconds + 2)).response as stream:
                async for line in stream.content:
                    event = msgspec.json.decode(line)
                    if event["type"] == "ERROR":
                        raise ApiError(event["object"]["code"], event["object"]["message"])
                    yield event["type"], event["object"]

    async def _send(
        self, method: str, path: str, headers: dict[str, str], body: Json | None, timeout: float
    ) -> RESTResponse:
        request = await self._client.param_serialize(
            method, path, header_params=headers, body=body, auth_settings=["BearerToken"]
        )
        response = await self._client.call_api(*request, _request_timeout=aiohttp.ClientTimeout(total=timeout))
        if response.status >= 400:
            message = (await response.read())[:500].decode(errors="replace").strip()
            raise ApiError(response.status, f"{method} {path}: {message}")
        return response


@contextmanager
def _convert_errors(operation: str) -> Iterator[None]:
    try:
        yield
    except (aiohttp.ClientError, OSError, msgspec.DecodeError) as error:
        raise ApiError(0, f"{operation}: {str(error) or 'no response'}") from None
