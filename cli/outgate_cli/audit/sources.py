"""Decrypted records, read either from review's API or from an export with an auditor's key."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import click
import msgspec

from outgate.escaping import escape_control_characters
from outgate.records.entries import STARTED, RecordEntry, unseal_export
from outgate.records.export_format import TrustedKeys
from outgate.records.keys import compute_key_id, parse_review_keys
from outgate.records.search import NewestEntries, QueryMatcher, SearchQuery
from outgate.records.verifier import VerificationError, Verifier
from outgate.wire.policies import PolicyDocument
from outgate_cli.audit.files import load_identities, load_trusted_keys, read_lines
from outgate_cli.oncall.client import ReviewClient, add_client_options, decode_response
from outgate_review.schemas import EntryPageHeader, ExportPage, PolicyVersion, SearchResult, SessionInfo, Timeline

# Review indexes for some seconds before each empty page.
_MAX_EMPTY_PAGES = 60
_decode_entries = msgspec.json.Decoder(RecordEntry).decode_lines
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_OPTIONS = [
    click.option("--file", type=_FILE, help="Read this export, in place of review. It needs --key and --identity."),
    click.option("--key", "keys", type=_FILE, multiple=True, help="Review's public key, to verify with. Repeatable."),
    click.option("--identity", "identities", type=_FILE, multiple=True, help="An auditor's key, or review's root key."),
]


def fetch_export_pages(client: ReviewClient, session: str | None, namespace: str | None) -> Iterator[bytes]:
    page = client.get(ExportPage, "export", session=session, namespace=namespace)
    yield page.lines.encode()
    while page.cursor:
        page = client.get(ExportPage, "export", cursor=page.cursor)
        yield page.lines.encode()


def _filter_by_policy(entries: Iterable[RecordEntry], policy: str | None) -> Iterator[RecordEntry]:
    is_selected = policy is None
    for entry in entries:
        if policy is not None and entry.kind == STARTED:
            is_selected = entry.event.get("policy") == policy
        if is_selected:
            yield entry


class RecordSource:
    """A reader of record entries. With `identities`, it verifies and decrypts locally and never transmits the key."""

    def __init__(
        self, client: ReviewClient, file: Path | None, keys: tuple[Path, ...], identities: tuple[Path, ...]
    ) -> None:
        if file and not (keys and identities):
            raise click.UsageError("--file needs --key, review's public key, and --identity, an auditor's private key")
        self.as_json = client.as_json
        self.print_result = client.print_result
        self._client = client
        self._file = file
        self._keys = keys
        self._identities = load_identities(identities)

    def read_entries(self, session: str | None = None, namespace: str | None = None) -> Iterator[RecordEntry]:
        """Yield entries ordered by session start time, then by sequence number."""
        if self._identities:
            yield from self._decrypt_locally(session, namespace)
            return
        all_sessions = (
            () if session else self._client.get_pages(SessionInfo, "started", 2**31, "sessions", namespace=namespace)
        )
        for id in [session] if session else [listed.id for listed in reversed(all_sessions)]:
            block: int | None = 0
            cursor = None
            while cursor or block is not None:
                timeline = self._client.get(Timeline, "sessions", id, "timeline", block=block, cursor=cursor)
                block, cursor = timeline.later, timeline.cursor
                yield from timeline.entries

    def stream_entries(
        self, session: str | None, namespace: str | None, policy: str | None, since: float
    ) -> Iterator[RecordEntry]:
        """Like `read_entries`, but from review's index if possible. Sessions inactive `since` then may be omitted."""
        if not self._identities:
            pages = self._fetch_indexed_pages(session=session, namespace=namespace, policy=policy, since=since)
            try:
                return chain(next(pages), chain.from_iterable(pages))
            except click.ClickException:
                pass  # Review's storage is full, so it cannot index. Any other error recurs below.
        return _filter_by_policy(self.read_entries(session, namespace), policy)

    def find_policy(self, namespace: str, sha256: str | None) -> PolicyDocument | None:
        if sha256 and not self._file:
            with suppress(click.ClickException):
                return self._client.get(PolicyDocument, "policies", namespace, sha256)
        return None

    def list_policy_names(self, namespace: str | None, policy: str | None) -> set[str]:
        """Return `namespace/name` of each policy that review has a version of."""
        if self._file:
            return set()
        versions = self._client.get_pages(PolicyVersion, "stored", 2**31, "policies", namespace=namespace)
        return {f"{version.namespace}/{version.policy}" for version in versions if policy in (None, version.policy)}

    def _fetch_indexed_pages(self, **query: object) -> Iterator[list[RecordEntry]]:
        cursor, empty_page_count = None, 0
        while cursor != "":
            first_line, _, lines = self._client.get(bytes, "entries", cursor=cursor, **query).partition(b"\n")
            cursor = decode_response(200, first_line, EntryPageHeader).cursor
            empty_page_count = 0 if lines else empty_page_count + 1
            if empty_page_count > _MAX_EMPTY_PAGES:
                raise click.ClickException("review is still indexing the records; try again later")
            if lines or not cursor:
                yield _decode_entries(lines)

    def search(self, query: SearchQuery) -> SearchResult:
        if not self._identities:
            parameters = {name: value or None for name, value in msgspec.to_builtins(query).items()}
            return self._client.get(SearchResult, "records", **parameters)
        matches = NewestEntries(query.limit)
        matches.add_entries(filter(QueryMatcher(query).matches, self._decrypt_locally(query.session, query.namespace)))
        return SearchResult(entries=matches.entries, behind=False, truncated=matches.is_truncated)

    def _decrypt_locally(self, session: str | None, namespace: str | None) -> Iterator[RecordEntry]:
        is_selected = session_found = has_decrypted = has_sealed = False
        try:
            for entry in unseal_export(
                Verifier(self._read_export_lines(session, namespace), self._load_trusted_keys()).iterate_records(),
                self._identities,
            ):
                if entry.kind == STARTED:
                    is_selected = (
                        entry.session == session if session else entry.event["pod"].startswith(f"{namespace}/")
                    )
                    is_selected |= not session and not namespace
                    session_found |= is_selected
                elif is_selected:
                    has_decrypted, has_sealed = has_decrypted or not entry.is_sealed, has_sealed or entry.is_sealed
                if is_selected:
                    yield entry
        except VerificationError as error:
            raise click.ClickException(
                f"the records cannot be trusted: {escape_control_characters(str(error))}"
            ) from None
        if session and not session_found:
            raise click.ClickException(f'the export has no session "{escape_control_characters(session)}"')
        if has_sealed and not has_decrypted:
            ids = ", ".join(compute_key_id(identity.public_key()).hex() for identity in self._identities)
            raise click.ClickException(f"no record is sealed to {ids}; give the key that was configured at the time")

    def _read_export_lines(self, session: str | None, namespace: str | None) -> Iterable[bytes]:
        if self._file:
            with self._file.open("rb") as file:
                yield from read_lines(file)
        else:
            for page in fetch_export_pages(self._client, session or None, namespace or None):
                yield from page.splitlines()

    def _load_trusted_keys(self) -> TrustedKeys:
        if self._keys:
            return load_trusted_keys(self._keys)
        return TrustedKeys(parse_review_keys(self._client.get(bytes, "audit-key")))


def add_source_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the record source options to `command`, and pass it a `RecordSource` instead of their values."""

    @functools.wraps(command)
    def wrapper(
        client: ReviewClient, file: Path | None, keys: tuple[Path, ...], identities: tuple[Path, ...], **options: Any
    ) -> None:
        command(RecordSource(client, file, keys, identities), **options)

    decorated = add_client_options(wrapper)
    for option in reversed(_OPTIONS):
        decorated = option(decorated)
    return decorated
