"""Replaces each secret with the same number of asterisks, so that lengths and framing stay valid.

Reference: Credentials / Masking

Each secret that the sidecar holds is replaced by as many asterisks, in the headers, bodies and trailers of every
response, on any rule. So are its base64 and hex, wrapped at any column from 20. Any of these may be escaped, wholly or
in part, as in URLs, JSON, HTML, XML and quoted-printable, and a secret of several lines may have other line ends.

- On a rule with a credential, well-known tokens are masked too: those of GitHub, GitLab, Slack, AWS, Vault, Google,
  Stripe, npm, PyPI, OpenAI, Anthropic and Hugging Face, and PEM private keys. Presigned URLs pass unchanged, and so do
  tokens in a download: an archive, or a `GET` response with a strong `ETag` that supports ranges.
- A guessable secret, which is at most two words and a number in 12 bytes, is masked only for its credential's hosts.
- One user's own credential is masked in other users' responses too, unless it is guessable, or its letters or digits
  are escaped.
- The end of a chunk that may start a secret is delayed until the next chunk. Only a secret's first three bytes are
  compared for this, so an echo is no oracle. The end of an event, or of a gRPC or WebSocket message, is never delayed.
- A byte range or an sftp read is widened by the longest secret on both sides, masked, and trimmed. Several ranges are
  fetched as one and delivered in ascending order. A range of a compressed object is fetched from its first byte.
- A body in gzip, deflate, br or zstd is withheld while it is decoded, for up to 1 s or 8 MiB. If it is clean, the agent
  gets the original bytes, and otherwise the masked text. Past that limit, a body with no length is streamed decoded if
  the agent offered its coding. Any other streams unchanged, and a secret aborts it. An unknown coding gets 502.
- A compressed body is forwarded unread if its host is sent no credential and has only package presets' rules.
"""

from collections import defaultdict, deque
from collections.abc import Callable

from outgate.policy.policy import Policy
from outgate.secret import Secret
from outgate.token_formats import MAX_TOKEN_BYTES, TOKEN_PREFIXES, Span, count_pending_bytes, find_tokens
from outgate_sidecar.masking.literal_search import LiteralSearch
from outgate_sidecar.masking.scope import find_unrelated_credentials, is_guessable
from outgate_sidecar.masking.secret_index import SecretIndex
from outgate_sidecar.masking.user_index import UserSecretIndex

MAX_VALUES_PER_NAME = 8
"""Limit: Masked values of one secret or token, across rotations. Beyond it, the oldest is no longer masked."""

MAX_USERS = 256
"""Limit: Principals whose credentials are masked. Beyond it, the least recent one's are masked from its next use."""
MAX_VALUES_PER_USER = 32
"""Limit: Masked values of one principal's own credentials. Beyond it, the least recently used is no longer masked."""

_ASTERISKS = b"*" * 256
# Line ends that are not part of the secret may frame events or headers.
_ASTERISKS_AND_LINE_ENDS = bytes(byte if byte in b"\r\n" else ord("*") for byte in range(256))
_EVENT_ENDS = (b"\n\n", b"\n\r\n")
# Whether a token starts a word depends on the escape sequence before it.
_TOKEN_LOOKBEHIND_BYTES = 6
_NO_CREDENTIALS: frozenset[str] = frozenset()


class _Search:
    """An immutable search for the secrets of `names_by_value` and, optionally, for well-known tokens."""

    def __init__(self, names_by_value: dict[bytes, str], token_formats: bool) -> None:
        self.names_by_value = names_by_value
        self._index, self._token_formats = SecretIndex(names_by_value), token_formats
        self._prefixes = TOKEN_PREFIXES if token_formats else frozenset()
        literals = self._index.triggers | self._prefixes
        self._find_literals = LiteralSearch(literals).find_present if literals else lambda data: []
        self.max_span_bytes = max(self._index.max_span_bytes, MAX_TOKEN_BYTES * token_formats)

    def find_spans(self, data: bytes) -> list[Span]:
        if not (literals := self._find_literals(data)):
            return []
        spans = self._index.find_secrets(data, self._index.triggers.intersection(literals))
        tokens = find_tokens(data, self._prefixes.intersection(literals))
        # The sort in `mask_slice` is stable, so a known secret is counted under its credential's name.
        return spans + [Span(start, end, f"({name})") for start, end, name in tokens if start < end]

    def find_pending(self, data: bytes) -> tuple[int, int]:
        context_length, withheld_length = self._index.find_pending(data)
        if not self._token_formats:
            return context_length, withheld_length
        tail = data[-MAX_TOKEN_BYTES:]
        token_length = count_pending_bytes(tail, self._prefixes.intersection(self._find_literals(tail)))
        return max(context_length, token_length + _TOKEN_LOOKBEHIND_BYTES), max(withheld_length, token_length)


class UserSecrets:
    """The secrets of one principal, which `extend_search` adds to the search of that principal's responses.

    They are also kept in `index`, for the responses to other principals.
    """

    def __init__(self, index: UserSecretIndex) -> None:
        self._index = index
        self._names_by_value: dict[bytes, str] = {}
        self._searches: dict[_Search, _Search] = {}

    def add(self, name: str, secret: Secret) -> None:
        if (previous_name := self._names_by_value.pop(value := secret.reveal(), None)) is None:
            self._searches.clear()
            if not is_guessable(value):
                self._index.add_secret(value, name)
        self._names_by_value[value] = previous_name or name
        self.remove_oldest(MAX_VALUES_PER_USER)

    def remove_oldest(self, retained_count: int) -> None:
        while len(self._names_by_value) > retained_count:
            del self._names_by_value[value := next(iter(self._names_by_value))]
            if not is_guessable(value):
                self._index.remove_secret(value)

    def extend_search(self, search: _Search, token_formats: bool) -> _Search:
        if search not in self._searches:
            self._searches = {search: _Search(search.names_by_value | self._names_by_value, token_formats)}
        return self._searches[search]


class _AllUsersSearch:
    """Extends `search` to the secrets of every user."""

    def __init__(self, search: _Search, index: UserSecretIndex) -> None:
        self._search, self._index = search, index
        self.max_span_bytes = max(search.max_span_bytes, index.max_span_bytes)

    def find_spans(self, data: bytes) -> list[Span]:
        return self._search.find_spans(data) + self._index.find_spans(data)

    def find_pending(self, data: bytes) -> tuple[int, int]:
        context_length, withheld_length = self._search.find_pending(data)
        pending_length = self._index.count_pending_bytes(data)
        return max(context_length, pending_length), max(withheld_length, pending_length)


class _SecretStore:
    """What a registry shares with its views. `searches` is keyed by the excluded credentials and `token_formats`."""

    def __init__(self, on_masked: Callable[[str], None]) -> None:
        self.on_masked = on_masked
        self.values: defaultdict[str, deque[bytes]] = defaultdict(lambda: deque(maxlen=MAX_VALUES_PER_NAME))
        self.users: dict[str, UserSecrets] = {}
        self.user_index = UserSecretIndex()
        self.guessable_credentials: set[str] = set()
        self.searches: dict[tuple[frozenset[str], bool], _Search] = {}

    def build_search(self, excluded: frozenset[str], token_formats: bool) -> _Search:
        names_by_value = {
            value: name
            for name, values in self.values.items()
            for value in values
            if not (_get_credential_name(name) in excluded and is_guessable(value))
        }
        return self.searches.setdefault((excluded, token_formats), _Search(names_by_value, token_formats))


def _get_credential_name(secret_name: str) -> str:
    return secret_name.partition("/")[0]


class SecretRegistry:
    """The current and recent values of every secret that the sidecar has loaded. Use it on the event loop only.

    With `token_formats`, well-known tokens are masked too. `masked_count` is of this object, not of its views.
    """

    __slots__ = ("_scope", "_store", "_user_secrets", "masked_count", "token_formats")

    def __init__(self, on_masked: Callable[[str], None] = lambda name: None) -> None:
        self._store = _SecretStore(on_masked)
        self._scope: tuple[Policy, str] | None = None
        self._user_secrets: UserSecrets | None = None
        self.token_formats = False
        self.masked_count = 0

    def add(self, name: str, secret: Secret) -> None:
        store, value = self._store, secret.reveal()
        values = store.values[name]
        if value in values:
            values.remove(value)
        else:
            store.searches.clear()
        values.append(value)
        if is_guessable(value):
            store.guessable_credentials.add(_get_credential_name(name))

    def get_user_secrets(self, principal: str) -> UserSecrets:
        users = self._store.users
        users[principal] = users.pop(principal) if principal in users else UserSecrets(self._store.user_index)
        if len(users) > MAX_USERS:
            users.pop(next(iter(users))).remove_oldest(0)
        return users[principal]

    def create_view(
        self, scope: tuple[Policy, str] | None = None, *, token_formats: bool, principal: str = ""
    ) -> SecretRegistry:
        """Return a registry of the same secrets for one response. `scope` is the policy and the upstream's host."""
        view = object.__new__(SecretRegistry)
        view._store, view._scope, view.token_formats, view.masked_count = self._store, scope, token_formats, 0
        view._user_secrets = self._store.users.get(principal)
        return view

    def _get_search(self) -> _Search | _AllUsersSearch:
        store, excluded = self._store, _NO_CREDENTIALS
        if store.guessable_credentials and self._scope:
            excluded = find_unrelated_credentials(*self._scope) & store.guessable_credentials
        search = store.searches.get((excluded, self.token_formats)) or store.build_search(excluded, self.token_formats)
        if self._user_secrets:
            search = self._user_secrets.extend_search(search, self.token_formats)
        return _AllUsersSearch(search, store.user_index) if store.user_index.max_span_bytes else search

    @property
    def max_span_bytes(self) -> int:
        """The most bytes that one secret can occupy, or 0 if there is nothing to mask."""
        return self._get_search().max_span_bytes

    def mask(self, data: bytes) -> bytes:
        """Return `data` masked, or the same object if it contains no secret."""
        spans = self._get_search().find_spans(data)
        return self.mask_slice(data, spans, 0, len(data)) if spans else data

    def mask_slice(self, data: bytes, spans: list[Span], start: int, end: int) -> bytes:
        """Return `data[start:end]` with `spans` masked, and count each secret that ends in that slice."""
        chunks: list[bytes] = []
        position, previous_end = start, 0
        for span in sorted(spans, key=lambda span: (span.start, -span.end)):
            if span.start >= previous_end and start < span.end <= end:
                self.masked_count += 1
                self._store.on_masked(span.name)
            previous_end = max(previous_end, span.end)
            mask_start, mask_end = max(span.start, position), min(span.end, end)
            if mask_start < mask_end:
                table = _ASTERISKS if self._is_literal(data[span.start : span.end]) else _ASTERISKS_AND_LINE_ENDS
                chunks += data[position:mask_start], data[mask_start:mask_end].translate(table)
                position = mask_end
        return b"".join([*chunks, data[position:end]])

    def _is_literal(self, text: bytes) -> bool:
        return any(text in values for values in self._store.values.values())


class StreamMasker:
    """Masks one stream, including secrets that span chunk boundaries."""

    __slots__ = ("_masks", "_released_bytes", "_tail", "has_masked")

    def __init__(self, masks: SecretRegistry) -> None:
        self._masks = masks
        # The unmasked end of the stream so far. Its first `_released_bytes` bytes have been returned.
        self._tail = b""
        self._released_bytes = 0
        self.has_masked = False

    def feed(self, data: bytes, *, boundary: bool = False) -> bytes:
        """Return the masked bytes that can be forwarded now: all of them at a `boundary` or at the end of an event.

        Set `boundary` where the reader may wait for this data before the writer sends more. Of a secret that spans a
        boundary, only the part after it is masked.
        """
        masks = self._masks
        search = masks._get_search()
        if not search.max_span_bytes:
            return data
        data = self._tail + data
        spans = search.find_spans(data)
        # A secret may continue after a blank line, as an encrypted PEM key does, but not after an event in JSON.
        json_event_ended = data.endswith(b"}\n\n")
        if json_event_ended and not (spans or self._tail):
            return data
        event_ended = data.endswith(_EVENT_ENDS)
        context_length, withheld_length = (0, 0) if json_event_ended else search.find_pending(data)
        start = self._released_bytes
        end = len(data) if boundary or event_ended else max(start, len(data) - withheld_length)
        tail_start = max(0, min(end, len(data) - context_length))
        if spans:
            self.has_masked = True
            tail_start = min([tail_start, *(span.start for span in spans if span.end > tail_start)])
        self._tail, self._released_bytes = data[tail_start:], end - tail_start
        return masks.mask_slice(data, spans, start, end) if spans else data[start:end]

    def finish(self, data: bytes = b"") -> bytes:
        """Return the rest of the stream, of which `data` is the last chunk."""
        data, start = self._tail + data, self._released_bytes
        self._tail, self._released_bytes = b"", 0
        spans = self._masks._get_search().find_spans(data)
        self.has_masked |= bool(spans)
        return self._masks.mask_slice(data, spans, start, len(data))

    @property
    def withheld_bytes(self) -> int:
        """How many bytes have been fed and not yet returned."""
        return len(self._tail) - self._released_bytes
