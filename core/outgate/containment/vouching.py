"""Selection of the values that one response vouches for, and of the owner of the record that it holds.

Reference: Containment / What vouches

- A value must occur as a whole token, with the same case: `bob@example.com` occurs in `Mail <bob@example.com>.`, but
  not in `jimbob@example.com` or `bob@example.com.au`. A task may write a number as `#42` or `$98.70`.
- A response must be JSON with a 2xx status, and its request must not contain the value. The request is searched
  regardless of case or Unicode form, through JSON and URL escapes, base64 and hex.
- The request's arguments, query and wildcard path segments must be vouched for, except flags and paging or format
  parameters such as `limit` and `sort`.
- A compressed or binary request, a batch under several rules, a failed MCP call and a store with unreviewed writes
  vouch for nothing.
- A value that the session wrote in any action above `read` is never vouched for by a response. After a write that is
  binary, compressed or over 256 KiB, its host vouches for nothing. The exception is the `id`, `number` or `key` of what
  a POST created.
- Under `mcp`, `vouches` and `redact` are paths within the tool's `structuredContent`, and within JSON in its text.
- Every word of a vouching field is vouched for. A filter narrows that: `$[?match(@, '[a-z-]+')]`.
- `$.items[*].id as node if number as issue` vouches for an `id` only if the `number` in the same object is already
  vouched for as an `issue`.
- A guard with a kind accepts a field of that kind, the task parameter of that name, or a value that the summary
  introduces with it (`order 17`). An `amount` may have a currency, and an `issue` may have a `#` or be a vouched URL.
  `email`, `url`, `account` and `phone` are recognized by form.
- A restart of the sidecar loses vouched values, except an isolated task's, so the next guarded action is held.
"""

import re
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import batched
from typing import Any

from outgate.containment.compiler import RuleContainment
from outgate.containment.echo_filter import EchoFilter
from outgate.containment.jsonpath import iterate_leaves
from outgate.containment.response_history import ResponseSource
from outgate.containment.steering import find_argument_steering, find_path_steering, is_steering_vouched
from outgate.containment.token_match import split_tokens
from outgate.containment.value_kinds import extract_destinations
from outgate.containment.vouched_values import UNKNOWN_OWNER, Role, VouchEntry, find_voucher, hash_value
from outgate.containment.written_values import has_unread_write, is_written
from outgate.model.base import Class
from outgate.policy.decision import Decision
from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.rule import CompiledHttpRule
from outgate.reasons import ActionRefusedError
from outgate.state import State

_ID_KEY = re.compile(r"(?i:id|iid|uuid|node_id|number|key|ts|url)")
_ISSUE_URL = re.compile(r"https://\S{1,512}/(?:pull|issues)/(\d{1,12})")
_ID = re.compile(r"[\w.:=-]{1,128}")
_VALUES_PER_UPDATE = 128


class ResponseVoucher:
    """Reads the documents of one successful response. `state` is the session's when the request was committed.

    `earlier_calls` is what the agent sent before for this MCP result, or None if that is unknown.
    """

    def __init__(
        self,
        containments: list[RuleContainment],
        action: HttpAction,
        decision: Decision,
        state: State,
        source: ResponseSource,
        earlier_calls: bytes | None,
    ) -> None:
        self._action, self._decision, self._source = action, decision, source
        self._state = decision.token_state or state
        self._earlier_calls = earlier_calls or b""
        self._owner_fields = [containment.owner for containment in containments if containment.owner]
        # The response to a batch under several rules cannot be attributed to one, so it vouches for nothing.
        self._containment = containments[0] if len(containments) == 1 else RuleContainment()
        # If this is a list, `read_document` adds to it in place of changing the session, and so can run in a worker.
        self.deferred_updates: list[Callable[[], None]] | None = None
        self._echo_filter = None
        if self._containment.vouches and earlier_calls is not None and not source.has_unreviewed_writes:
            self._echo_filter = EchoFilter.from_action(action, decision, earlier_calls)

    def stop_vouching(self) -> None:
        self._echo_filter = None

    def read_document(self, document: Any) -> None:
        """Add the owners of `document` and its vouched values to the session's table."""
        state = self._state
        owners = {
            hash_value(state.scope, value)
            for field in self._owner_fields
            for match in field.find_matches(document)
            for value in iterate_leaves(match.obj)
        }
        is_anonymous = self._owner_fields and not owners and any(iterate_leaves(document))
        owner = next(iter(owners)) if len(owners) == 1 else b""
        read_owners = {UNKNOWN_OWNER} if is_anonymous else owners
        for values in list(batched(self._select_values(document), _VALUES_PER_UPDATE, strict=False)) or [()]:
            update, read_owners = partial(self._update_table, read_owners, owner, values), set()
            if self.deferred_updates is None:
                update()
            else:
                self.deferred_updates.append(update)

    def _update_table(self, read_owners: set[bytes], owner: bytes, values: tuple[tuple[str, str], ...]) -> None:
        state = self._state
        for read_owner in read_owners:
            state.memory.vouched.record_entry(VouchEntry(Role.OWNER, read_owner, scope=state.scope))
        for kind, value in values:
            state.memory.add_vouched_values(state.scope, [value], self._source.target, kind, owner)

    def _select_values(self, document: Any) -> Iterator[tuple[str, str]]:
        if self._echo_filter is None:
            return
        is_steered = self._is_steered and not has_unread_write(self._state, self._action)
        for field in self._containment.vouches:
            for match in field.find_matches(document):
                if field.condition and not self._is_field_vouched(match.parent and match.parent.obj, *field.condition):
                    continue
                texts = _extract_texts(match.obj, field.kind)
                if self._is_created_id(match.parts, texts):
                    yield field.kind, texts[0]
                elif is_steered:
                    tokens = (token for text in texts for token in split_tokens(text))
                    values = self._echo_filter.drop_echoes(tokens)
                    yield from ((field.kind, value) for value in values if not is_written(self._state, value))

    def _is_field_vouched(self, record: Any, name: str, kind: str) -> bool:
        texts = _extract_texts(record.get(name), kind) if isinstance(record, dict) else []
        return len(texts) == 1 and find_voucher(texts[0], kind, self._state) is not None

    @cached_property
    def _steering(self) -> tuple[list[tuple[str, str]], list[tuple[str, str]]] | None:
        """The steering values of the path and of the arguments, or None if the request cannot be parsed."""
        rule = self._decision.rule
        assert isinstance(rule, CompiledHttpRule)
        try:
            arguments = list(find_argument_steering(self._action, list(self._decision.parts), self._earlier_calls))
        except ActionRefusedError:
            return None
        return list(find_path_steering(self._action, rule)), arguments

    def _are_vouched(self, values: list[tuple[str, str]]) -> bool:
        return all(is_steering_vouched(name, value, self._state) for name, value in values)

    @cached_property
    def _is_steered(self) -> bool:
        """Whether the chain from the task is unbroken."""
        return self._containment.vouches_always or (
            self._steering is not None and all(map(self._are_vouched, self._steering))
        )

    @cached_property
    def _creation_arguments(self) -> set[str] | None:
        """The arguments of a request that creates something, or None for any other request.

        Its text is free. An id would stand for an unvouched destination in it, though, as a new contact's does.
        """
        rule = self._decision.rule
        if self._action.method != "POST" or rule is None or rule.class_ is Class.READ or self._steering is None:
            return None
        if any(part.read and not part.follow_up for part in self._decision.parts):
            return None
        path, arguments = self._steering
        destinations = [(name, item) for name, value in arguments for item in extract_destinations(value)]
        references = [(name, value) for name, value in arguments if name.lower().endswith("id")]
        if not self._are_vouched([*destinations, *references, *(item for item in path if _is_id(item[1]))]):
            return None
        return {value.casefold() for _, value in (*path, *arguments)}

    def _is_created_id(self, location: tuple[int | str, ...], texts: list[str]) -> bool:
        if len(texts) != 1 or not all(isinstance(key, str) for key in location):
            return False
        if not (_ID_KEY.fullmatch(str(location[-1])) and _ID.fullmatch(texts[0])):
            return False
        return self._creation_arguments is not None and texts[0].casefold() not in self._creation_arguments


def _extract_texts(value: Any, kind: str) -> list[str]:
    """Return the scalars in `value`. For the kind `issue`, a URL is replaced by its number."""
    texts = list(iterate_leaves(value))
    return [url[1] if (url := _ISSUE_URL.fullmatch(text)) else text for text in texts] if kind == "issue" else texts


def _is_id(segment: str) -> bool:
    """Whether a path segment names an existing record, and not a namespace such as a repository."""
    return segment.isdigit() or "@" in segment
