"""The client for review's API, and the options that select a cluster or a local state directory."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

import click
import msgspec

from outgate.escaping import escape_control_characters
from outgate_review.schemas import PAGE_SIZE

# (method, path and query, request body) -> (status, response body)
Transport = Callable[[str, str, bytes | None], tuple[int, bytes]]

_OPTIONS = [
    click.option("--state", type=click.Path(path_type=Path), metavar="DIR", help="A local run, in place of a cluster."),
    click.option("--kubeconfig", type=click.Path(exists=True, dir_okay=False), help="Default: as for kubectl."),
    click.option("--context", help="The kubeconfig's context."),
    click.option(
        "--review-namespace", default="outgate-system", envvar="OUTGATE_NAMESPACE", help="Where Outgate is installed."
    ),
    click.option("--as", "user", metavar="USER", help="Act as this user: freely with --state, else by impersonation."),
    click.option("--as-group", "groups", metavar="GROUP", multiple=True, help="A group of that user. Repeatable."),
    click.option("--json", "as_json", is_flag=True, help="Print JSON."),
]


class ReviewClient:
    def __init__(self, connect: Callable[[], Transport], as_json: bool) -> None:
        self._connect = functools.cache(connect)
        self.as_json = as_json

    def get[T](self, response_type: type[T], *path: str, **query: object) -> T:
        query_string = urlencode({name: value for name, value in query.items() if value is not None})
        return self._call_api("GET", response_type, path, f"?{query_string}" if query_string else "", None)

    def post[T](self, response_type: type[T], *path: str, **body: object) -> T:
        return self._call_api("POST", response_type, path, "", msgspec.json.encode(body))

    def get_pages(self, response_type: Any, sort_field: str, limit: int, *path: str, **query: object) -> list[Any]:
        """Fetch up to `limit` items, using the timestamp in `sort_field` as the pagination cursor."""
        items: list[Any] = []
        while (page_size := min(PAGE_SIZE, limit - len(items))) > 0:
            before = getattr(items[-1], sort_field) if items else None
            page = self.get(list[response_type], *path, before=before, limit=page_size, **query)
            items += page
            if len(page) < page_size:
                return items
        click.echo(f"Showing the newest {limit}; --limit shows more.", err=True)
        return items

    def print_result[T](self, value: T, print_text: Callable[[T], None]) -> None:
        if self.as_json:
            click.echo(msgspec.json.format(msgspec.json.encode(value)))
        else:
            print_text(value)

    def _call_api[T](
        self, method: str, response_type: type[T], path: tuple[str, ...], query: str, body: bytes | None
    ) -> T:
        if not all(segment.strip(".") for segment in path):
            raise click.UsageError("the id is empty; `list` shows the ids")
        target = "/v1/" + "/".join(quote(segment, safe="", errors="replace") for segment in path) + query
        return decode_response(*self._connect()(method, target, body), response_type)


def is_local() -> bool:
    return click.get_current_context().params["state"] is not None


def decode_response[T](status: int, body: bytes, response_type: type[T]) -> T:
    try:
        if status != 200:
            raise click.ClickException(escape_control_characters(msgspec.json.decode(body)["detail"]))
        return (
            body
            if isinstance(body, response_type if response_type is bytes else ())
            else msgspec.json.decode(body, type=response_type)
        )
    except msgspec.DecodeError, KeyError, TypeError:
        body_prefix = escape_control_characters(body[:200].decode(errors="replace"))
        raise click.ClickException(f"review returned an invalid response (status {status}): {body_prefix}") from None


def add_client_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the connection options to `command`, and pass it a `ReviewClient` instead of their values."""

    @functools.wraps(command)
    def wrapper(
        state: Path | None,
        kubeconfig: str | None,
        context: str | None,
        review_namespace: str,
        user: str | None,
        groups: tuple[str, ...],
        as_json: bool,
        **options: Any,
    ) -> None:
        def connect() -> Transport:
            if state:
                return click.get_current_context().with_resource(_connect_locally(state, user, groups))
            from outgate_cli.oncall.cluster import ClusterClient

            return ClusterClient(kubeconfig, context, review_namespace, user, groups).log_in()

        try:
            command(ReviewClient(connect, as_json), **options)
        except UnicodeEncodeError as error:
            raise click.UsageError(f"{error.object[:80]!a} is not valid text") from None

    decorated: Callable[..., None] = wrapper
    for option in reversed(_OPTIONS):
        decorated = option(decorated)
    return decorated


@contextmanager
def _connect_locally(state: Path, user: str | None, groups: tuple[str, ...]) -> Iterator[Transport]:
    import asyncio
    from contextlib import AsyncExitStack

    import aiohttp
    from yarl import URL

    from outgate_review import local
    from outgate_review.auth import TICKET_HEADER
    from outgate_review.errors import StartupError
    from outgate_review.schemas import User

    async def send_request(method: str, path: str, body: bytes | None) -> tuple[int, bytes]:
        headers = {TICKET_HEADER: keys.issue_token(User(name=user or local.get_user_name(), groups=groups))}
        async with aiohttp.request(method, URL(url + path, encoded=True), data=body, headers=headers) as response:
            return response.status, await response.read()

    stack = AsyncExitStack()
    with asyncio.Runner() as runner:
        try:
            url, keys = runner.run(stack.enter_async_context(local.serve_api(state)))
            yield lambda method, path, body: runner.run(send_request(method, path, body))
        except StartupError as error:
            raise click.ClickException(str(error)) from None
        finally:
            runner.run(stack.aclose())
