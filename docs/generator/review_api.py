"""Review's HTTP API, from its OpenAPI document."""

from collections.abc import Iterator
from itertools import groupby

from docs.generator.markdown import format_table
from outgate_review.api.openapi import build_openapi_document
from outgate_review.errors import ErrorReason

_INTRODUCTION = """\
`GET /v1/openapi.json` has every schema, and needs no login:

```sh
kubectl get --raw /api/v1/namespaces/outgate-system/services/https:outgate-review:https/proxy/v1/openapi.json
```

## Log in

A caller proves its Kubernetes identity without giving review a credential.

1. Generate a secret of 64 lower-case hex digits.
2. Create a CertificateSigningRequest for the signer `outgate.dev/review`, named `outgate-login-` and the hex SHA-256
   of that text. Any well-formed request will do: nothing signs it, but the API server writes your identity into it.
3. POST `{"secret": "…"}` to `/v1/tickets`. Review deletes the request, and returns a `ticket`.
4. Send the ticket in the header `Outgate-Ticket`. Each call is checked against [RBAC](../review.md#give-people-access).

## Operations

Times are Unix seconds, and lists are newest first. For the next page, pass the last item's time as `before`, or the
response's `cursor`."""


def generate_page() -> Iterator[str]:
    yield "# Review's API"
    yield _INTRODUCTION
    yield format_table(
        ("Operation", "Does", "Query"),
        (
            (
                f"`{method.upper()} {path}`",
                operation["summary"],
                ", ".join(f"`{item['name']}`" for item in operation["parameters"] if item["in"] == "query"),
            )
            for path, operations in build_openapi_document()["paths"].items()
            for method, operation in operations.items()
        ),
    )
    yield "## Refusals"
    yield (
        "A refusal is `application/problem+json`, with `status`, `reason` and `detail`. What belongs to another team "
        "is `not-found`. After a 503 it is safe to retry."
    )
    yield format_table(
        ("Status", "Reasons"),
        (
            (str(status), ", ".join(f"`{reason}`" for reason in reasons))
            for status, reasons in groupby(ErrorReason, key=lambda reason: reason.status)
        ),
    )
