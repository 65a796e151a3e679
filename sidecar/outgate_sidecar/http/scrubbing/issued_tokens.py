"""Replaces the tokens in a response with placeholders, for a rule with `issuedTokens`."""

import html
import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import parse_qsl, urlencode

import msgspec

from outgate.containment.jsonpath import FieldPath
from outgate.model.http import IssuedTokens
from outgate.reasons import ActionRefusedError, Reason
from outgate_sidecar.credentials.backend import CredentialError
from outgate_sidecar.credentials.issued_tokens import MAX_ISSUED_TOKENS, PLACEHOLDER_PREFIX, IssuedTokenStore
from outgate_sidecar.http.scrubbing.scrubber import DIGEST_HEADERS, Scrubber, remove_headers
from outgate_sidecar.http.streams import Headers
from outgate_sidecar.masking.registry import SecretRegistry

MAX_ISSUING_RESPONSE_BYTES = 2**20
"""Limit: A response under a rule with `issuedTokens`. Beyond it, the response is refused with `unredactable`."""

_XML_LEAF = re.compile(r"<([\w:.-]{1,128}+)((?:\s[^<>]*+)?)>([^<]*+)</\1>")
_AWS_KEY_NAMES = ("accesskeyid", "secretaccesskey", "sessiontoken")


def _create_refusal(problem: str) -> ActionRefusedError:
    return ActionRefusedError(
        Reason.UNREDACTABLE,
        f"The rule has issuedTokens, and this response {problem}. Only a token endpoint's rule should have that field.",
    )


class IssuedTokenScrubber(Scrubber):
    """Runs before `inner`, which would otherwise mask a token of a well-known format and so make it unusable."""

    withholds_head = True

    def __init__(
        self,
        masks: SecretRegistry,
        inner: Scrubber | None,
        rule_name: str,
        settings: IssuedTokens,
        store: IssuedTokenStore,
    ) -> None:
        super().__init__(masks)
        self._masks, self._rule_name, self._store = masks, rule_name, store
        self._fields = [FieldPath(text) for text in settings.fields]
        self._inner = inner or Scrubber(masks)
        self._buffer = bytearray()
        self._token_count = 0

    def rewrite_head(self, headers: Headers, length: int | None) -> tuple[Headers, int | None]:
        return self._inner.rewrite_head(remove_headers(headers, DIGEST_HEADERS | {b"x-amz-crc32"}), None)

    def feed(self, data: bytes) -> Iterator[bytes]:
        self._buffer += data
        if len(self._buffer) > MAX_ISSUING_RESPONSE_BYTES:
            raise _create_refusal(f"is over {MAX_ISSUING_RESPONSE_BYTES >> 20} MiB")
        yield b""

    def finish(self) -> Iterator[bytes]:
        try:
            body = self._replace_tokens(self._buffer.decode("utf-8-sig").strip())
        except ValueError, RecursionError:
            raise _create_refusal("is not JSON, XML or a form") from None
        except CredentialError:
            raise _create_refusal("has a token that is too short or too long to mask") from None
        yield from self._inner.feed(body.encode() if self._token_count else bytes(self._buffer))
        yield from self._inner.finish()

    def _replace_tokens(self, text: str) -> str:
        if text.startswith("<"):
            return self._replace_in_xml(text)
        if text.startswith(("{", "[")):
            document = msgspec.json.decode(text)
            self._replace_in_document(document)
            return msgspec.json.encode(document).decode()
        if not re.fullmatch(r"(?:[\w.-]++=[^\s&]*+&?)*+", text):
            raise ValueError
        form = dict(parse_qsl(text, keep_blank_values=True))
        self._replace_in_document(form)
        return urlencode(form)

    def _replace_in_xml(self, text: str) -> str:
        """A field selects each element that has its last name."""
        leaves = [(leaf[1].rpartition(":")[2], html.unescape(leaf[3]).strip()) for leaf in _XML_LEAF.finditer(text)]
        elements = dict(leaves)
        aws_names = self._replace_aws_keys(elements)
        token_names = {path.keys[-1] for path in self._fields if path.keys}
        if "<![CDATA[" in text or (aws_names and sum(name in aws_names for name, _ in leaves) > len(aws_names)):
            raise _create_refusal("has CDATA or several sets of AWS keys")

        def replace_leaf(leaf: re.Match[str]) -> str:
            name, value = leaf[1].rpartition(":")[2], html.unescape(leaf[3]).strip()
            if name not in aws_names and not (name in token_names and value):
                return leaf[0]
            placeholder = elements[name] if name in aws_names else self._add(self._store.add_token, value)
            return f"<{leaf[1]}{leaf[2]}>{placeholder}</{leaf[1]}>"

        return _XML_LEAF.sub(replace_leaf, text)

    def _replace_in_document(self, document: Any) -> None:
        aws_members = {
            (id(node), name)
            for node in (document, *(match.obj for match in FieldPath("$..*").find_matches(document)))
            if isinstance(node, dict)
            for name in self._replace_aws_keys(node)
        }
        matches = {match.parts: match for path in self._fields for match in path.find_matches(document)}
        for match in matches.values():
            parent: Any = match.parent and match.parent.obj
            if isinstance(match.obj, dict | list):
                raise _create_refusal("has an object or an array in a token's field")
            if match.obj not in (None, "") and (id(parent), match.parts[-1]) not in aws_members:
                parent[match.parts[-1]] = self._add(self._store.add_token, str(match.obj))

    def _replace_aws_keys(self, members: dict[str, Any]) -> list[str]:
        """If `members` holds AWS keys, replace them and return their names."""
        names = {name.lower(): name for name, value in members.items() if isinstance(value, str)}
        key_id_name, secret_name, token_name = (names.get(name, "") for name in _AWS_KEY_NAMES)
        if not (key_id_name and secret_name):
            return []
        keys = members[key_id_name], members[secret_name], members[token_name] if token_name else ""
        members[key_id_name] = self._add(self._store.add_aws_keys, *keys)
        secret_names = [name for name in (secret_name, token_name) if name]
        members.update(dict.fromkeys(secret_names, f"{PLACEHOLDER_PREFIX}key"))
        return [key_id_name, *secret_names]

    def _add(self, add_to_store: Callable[..., str], *values: str) -> str:
        self._token_count += 1
        if self._token_count > MAX_ISSUED_TOKENS:
            raise _create_refusal(f"has over {MAX_ISSUED_TOKENS} tokens")
        return add_to_store(self._rule_name, *values, self._masks)
