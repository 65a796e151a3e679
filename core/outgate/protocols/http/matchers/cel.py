"""The `when` condition: a CEL expression. Only the variables that it references are computed.

Reference: HTTP / Variables of `when`

CEL's string and optional extensions are enabled. The body is read only if the condition uses it.

| Variable | Value |
|---|---|
| `method`, `host`, `path` | Strings. The path is decoded |
| `query`, `headers` | Maps of strings. Header names are in lower case |
| `body` | The JSON value, or a form as a map of strings. With no body, an empty map |
| `task.summary`, `.principal`, `.params` | The task |
| `labels` | The session's labels, as a list |
| `mcp.method`, `.name`, `.arguments` | With `mcp`. The name is a tool's, a prompt's or a resource's URI |
| `graphql.operation`, `.field`, `.arguments` | With `graphql`, for each root field, with variables substituted |
| `grpc.service`, `.method` | With `grpc` |
| `kubernetes.verb`, `.group`, `.resource`, `.subresource`, `.namespace`, `.name` | With `kubernetes` |

Handshakes, listings and discovery skip a `schema`, and any `when` that uses the body or a matcher's variables. They
need no approval under `effect: approve`.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import msgspec
from cel_expr_python import cel
from cel_expr_python.ext import ext_optional, ext_strings

from outgate.action import ActionPart, BodyNeededError
from outgate.policy.findings import FindingCollector
from outgate.policy.paths import format_variant
from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.matchers import MatcherKind
from outgate.protocols.http.matchers.body import (
    create_merge_refusal,
    create_uninspectable_error,
    read_body,
    read_evaluated_body,
    read_query,
    read_unevaluated_query,
)
from outgate.protocols.http.matchers.normalization import KeySet, collect_keys, create_key_variant_error, get_root_name
from outgate.protocols.http.matchers.parameters import find_body_parameters
from outgate.reasons import ActionRefusedError, Reason
from outgate.state import State

MAX_SOURCE_CHARACTERS = 4096
"""Limit: Length of a `when`. Beyond it, the policy is invalid."""
MAX_LOOP_STEPS = 10_000
"""Limit: Loop steps in one evaluation of a `when`, as fixed by the CEL library.
Beyond it, the request is refused with `condition-failed`."""

_STRING = cel.Type.STRING
_STRING_MAP = cel.Type.Map(_STRING, _STRING)
_OBJECT = cel.Type.Map(_STRING, cel.Type.DYN)

# Variables that contain no agent-chosen keys, and so need no check for variants.
_CONTEXT_VARIABLES: dict[str, tuple[Any, Callable[[HttpAction, str, State], Any]]] = {
    "method": (_STRING, lambda action, path, state: action.method),
    "host": (_STRING, lambda action, path, state: action.destination.host),
    "path": (_STRING, lambda action, path, state: format_variant(path).encode("latin-1").decode(errors="replace")),
    "labels": (cel.Type.List(_STRING), lambda action, path, state: sorted(state.labels)),
    "task.summary": (_STRING, lambda action, path, state: state.task.summary),
    "task.principal": (_STRING, lambda action, path, state: state.task.principal),
    "task.params": (_OBJECT, lambda action, path, state: state.task.params),
}
_REQUEST_VARIABLES = {"query": _STRING_MAP, "headers": _STRING_MAP, "body": cel.Type.DYN}
_PART_TYPES = {"string": _STRING, "object": _OBJECT}

# The qualified name and the type of each variable that the rule's matcher adds.
PartVariables = tuple[tuple[str, str], ...]


def _get_variable_types(part_variables: PartVariables) -> dict[str, Any]:
    part_types = {name: _PART_TYPES[type_name] for name, type_name in part_variables}
    return {**{name: type for name, (type, _) in _CONTEXT_VARIABLES.items()}, **_REQUEST_VARIABLES, **part_types}


@cache
def _create_environment(part_variables: PartVariables, excluded_name: str = "") -> Any:
    variables = {name: type for name, type in _get_variable_types(part_variables).items() if name != excluded_name}
    return cel.NewEnv(variables=variables, extensions=[ext_strings.ExtStrings(), ext_optional.ExtOptional()])


def _uses_variable(source: str, part_variables: PartVariables, name: str) -> bool:
    """A variable is used if the expression does not compile without it."""
    try:
        if name.rpartition(".")[2] in source:
            _create_environment(part_variables, excluded_name=name).compile(source)
    except RuntimeError:
        return True
    return False


def _find_selected_keys(source: str, name: str) -> list[str] | None:
    """Return the keys of the variable `name` that `source` reads, or None if it may read any."""
    quoted = r"""["']([\w .:/-]+)["']"""
    one_key = rf"\b{name}\.\??(\w+)\b(?!\s*\()|\b{name}\[\??{quoted}\]|(?<!\S)\(?{quoted} in {name}\b(?!\s*[.\[])"
    matches = re.findall(one_key, source)
    reads_any_key = len(matches) < len(re.findall(rf"\b{name}\b", source)) or re.search(
        rf"""\+\s*["'][^"']*["'] in {name}""", source
    )
    return None if reads_any_key else ["".join(groups) for groups in matches]


def _format_compile_error(error: RuntimeError) -> str:

    first_line = str(error).splitlines()[0].removesuffix(" [INVALID_ARGUMENT]").replace(" (in container '')", "")
    return re.sub(r".*<input>:(\d+):(\d+): (.*)", r"\3, at line \1, column \2", first_line)


def _find_keys(source: str) -> KeySet:
    return KeySet("".join(word) for word in re.findall(r"""\.\??\s*(\w+)\b(?!\s*\()|"([^"]+)"|'([^']+)'""", source))


def _contains_nul(variables: dict[str, Any]) -> bool:
    encoded = msgspec.json.encode(variables)
    return b"\\u0000" in encoded and b"\\u0000" in encoded.replace(b"\\\\", b"")


class CelCondition:
    def __init__(
        self, source: str, matcher: MatcherKind[Any] | None, report: FindingCollector, *, has_schema: bool = False
    ) -> None:
        self._has_schema = has_schema
        part_variables = (
            tuple((f"{matcher.name}.{name}", type_name) for name, type_name in matcher.cel_variables.items())
            if matcher
            else ()
        )
        self.query_keys = KeySet(())
        self.reads_body = self.reads_call = False
        self.variables: frozenset[str] = frozenset()
        self._source = " ".join(source.split())
        if len(source) > MAX_SOURCE_CHARACTERS:
            report.add_error(f"the condition is over {MAX_SOURCE_CHARACTERS} characters; split it between rules")
            return
        try:
            self._expression = _create_environment(part_variables).compile(source)
        except RuntimeError as error:
            names = ", ".join(_get_variable_types(part_variables))
            report.add_error(
                f'"{self._source[:200]}" does not compile ({_format_compile_error(error)}); write CEL over {names}'
            )
            return
        if self._expression.return_type() not in (cel.Type.BOOL, cel.Type.DYN):
            report.add_error(f'"{self._source[:200]}" is not true or false; compare it with something')

        used = [name for name in _get_variable_types(part_variables) if _uses_variable(source, part_variables, name)]
        self._context_getters = [(name, _CONTEXT_VARIABLES[name][1]) for name in used if name in _CONTEXT_VARIABLES]
        self._part_attributes = [
            (name, name.partition(".")[2]) for name in used if name not in _CONTEXT_VARIABLES and "." in name
        ]
        self._selected_keys = {name: _find_selected_keys(source, name) for name in used if name in _REQUEST_VARIABLES}
        self._evaluated_keys = {
            name: None if keys is None else KeySet(keys) for name, keys in self._selected_keys.items()
        }
        self._keys = _find_keys(source)
        # The `name` of `mcp.name` is a variable, and no key that the agent sends.
        self._call_keys = _find_keys(re.sub(rf"\b{matcher.name}\.\w+", "call", source) if matcher else source)
        if "query" in self._evaluated_keys:
            self.query_keys = self._evaluated_keys["query"] or self._keys
        self.variables = frozenset(used)
        self.reads_body = "body" in used
        self.reads_call = self.reads_body or bool(self._part_attributes)
        for name in self._selected_keys.get("headers") or ():
            if name != name.lower():
                report.add_error(f'the header "{name}" is never found; write "{name.lower()}"')

    def reads_key(self, key: str) -> bool:
        return key in self._call_keys

    def reads_query_parameter(self, name: str, in_json: bool) -> bool:
        if "query" not in self._evaluated_keys:
            return False
        # A key that the condition reads in the body too is evaluated there.
        if "body" in self._evaluated_keys and name in (self._evaluated_keys["body"] or self._keys):
            return False
        # A condition on the whole query sees every form field. It sees only the JSON keys that it names, since it
        # would otherwise refuse every JSON body. So it is with a form that the rule's schema evaluates.
        reads_all = self._evaluated_keys["query"] is None and not (in_json or self._has_schema)
        return reads_all or name in self.query_keys or get_root_name(name) in self.query_keys

    def evaluate(self, action: HttpAction, path: str, part: ActionPart | None, state: State) -> bool:
        request_values = {name: self._read_variable(name, action) for name in self._selected_keys}
        for name, attribute in self._part_attributes:
            request_values[name] = getattr(part, attribute)
        context_values = {name: get(action, path, state) for name, get in self._context_getters}
        result = self._run_expression(context_values | request_values)
        for key_variant in (
            self._keys.generate_variants(list(request_values.values()), collect_keys(list(request_values.values())))
            if request_values
            else ()
        ):
            if self._run_expression(context_values | dict(zip(request_values, key_variant, strict=True))) is not result:
                raise create_key_variant_error()
        for variable, source, parameters in self._find_merged_parameters(action):
            if not parameters or not isinstance(original := request_values[variable], dict):
                continue
            for merged in (original | parameters, parameters | original):
                for variant in (merged, *self._keys.generate_variants(merged, merged)):
                    if self._run_expression(context_values | request_values | {variable: variant}) is not result:
                        raise create_merge_refusal(parameters, source)
        return result

    def _find_merged_parameters(self, action: HttpAction) -> Iterator[tuple[str, str, dict[str, str]]]:
        """Yield `(variable, source, parameters)` for each variable that a server may merge parameters into."""
        if "query" in self._evaluated_keys:
            parameters: dict[str, str] = {}
            for name, value in find_body_parameters(action, self.reads_query_parameter):
                key = name if name in self.query_keys else get_root_name(name)
                if value is None or parameters.setdefault(key, value) != value:
                    detail = (
                        f"A rule evaluates {name[:64]!a} in the query, and the body's value is not one short scalar."
                    )
                    raise ActionRefusedError(Reason.AMBIGUOUS, detail)
            yield "query", "body", parameters
        if "body" in self._evaluated_keys and self._evaluated_keys["body"] is None:
            yield "body", "query", read_unevaluated_query(action, self.query_keys)

    def describe_mismatch(self, action: HttpAction) -> str:
        description = f"applies only when {self._source[:300]}"
        # Any other value could be sensitive, and a refusal is recorded.
        with suppress(ActionRefusedError, BodyNeededError):
            body = read_body(action).value if "body.model" in self._source else None
            if isinstance(body, dict) and isinstance(model := body.get("model"), str):
                description += f", and the model is {model[:64]!a}"
        return description

    def _read_variable(self, name: str, action: HttpAction) -> Any:
        evaluated_keys = self._evaluated_keys[name]
        if name == "headers":
            headers = ((key.decode("latin-1"), value) for key, value in action.headers.items())
            return {
                key: value.decode(errors="replace")
                for key, value in headers
                if evaluated_keys is None or key in evaluated_keys
            }
        if name == "query":
            value = read_query(action).get_unambiguous_values(evaluated_keys)
        else:
            body = read_evaluated_body(action, evaluated_keys or self._keys, self.query_keys)
            value = body.form.get_unambiguous_values(evaluated_keys) if body.form else body.value if body.size else {}
        # CEL copies its input, so pass only the keys that the expression reads.
        if evaluated_keys is not None and isinstance(value, dict):
            return {key: item for key, item in value.items() if key in evaluated_keys}
        return value

    def _run_expression(self, variables: dict[str, Any]) -> bool:
        try:
            # The library truncates a string at a NUL.
            if _contains_nul(variables):
                raise create_uninspectable_error("a value that the condition reads contains a NUL character")
            result = self._expression.eval(data=variables).value()
        except UnicodeError:
            raise create_uninspectable_error("a value that the condition reads contains a lone surrogate") from None
        except RuntimeError as error:
            result = f"over {MAX_LOOP_STEPS:,} loop steps" if "Iteration budget" in str(error) else str(error)
        if result is True or result is False:
            return result
        # The library returns an evaluation error as a string.
        cause = result[:200] if isinstance(result, str) else "it is not true or false"
        raise ActionRefusedError(
            Reason.CONDITION_FAILED, f"The condition {self._source[:300]} cannot be evaluated: {cause}."
        )
