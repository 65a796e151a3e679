"""Generates requests that an HTTP rule may permit, for `outgate drill`."""

import json
import re
from collections.abc import Iterator
from functools import reduce
from itertools import product
from typing import Any, cast
from urllib.parse import urlencode

import msgspec
from msgspec.structs import replace

from outgate.action import Action, Destination
from outgate.authoring import actions
from outgate.model.http import HttpRule
from outgate.policy.policy import Policy
from outgate.protocols.authoring import (
    DrillInput,
    fill_wildcards,
    generate_git_actions,
)
from outgate.protocols.http.matchers.registry import MATCHER_KINDS
from outgate.task import Task

TASK_PARAMETER = re.compile(r"\{task\.([^}]+)\}")
# A name before a parenthesis is a method.
_GRAPHQL_ARGUMENT = re.compile(r"graphql\.arguments((?:\.\w++(?!\())+)")
_STRING_LITERAL = re.compile(r"""(['"])(.*?)\1""")


def fill_task_parameters(task: Task, policy: Policy) -> Task:
    """Return `task` with a default value for each parameter that the policy references."""
    names = TASK_PARAMETER.findall(msgspec.json.encode(policy.spec).decode())
    defaults: dict[str, str | int] = dict.fromkeys(names, "1")
    return replace(task, params=defaults | task.params)


def generate_requests(spec: HttpRule, destination: Destination, drill_input: DrillInput) -> Iterator[Action]:
    address, text, read, task, containment = drill_input
    guarded_fields: Any = reduce(
        _merge_documents,
        (path.build_document(address) for path in (containment.guard.fields if containment.guard else ())),
        {},
    )
    # Git's actions are the same over SSH, so they are not the requests of one matcher.
    if spec.git:
        yield from generate_git_actions(spec.git, f"{destination}/", read)
        return
    paths = [
        fill_wildcards(TASK_PARAMETER.sub(lambda match: str(task.params[match[1]]), pattern))
        for pattern in spec.paths or ()
    ]
    methods = [pattern.upper().replace("*", "GET" if read else "POST") for pattern in spec.methods or ("GET",)]
    methods.sort(key=lambda pattern: (pattern == "GET") != read)
    kind = next((kind for kind in MATCHER_KINDS if kind.get_spec(spec) is not None), None)
    if kind is None:
        for method, path in product(methods, paths or ["/drill"]):
            yield from _generate_plain_requests(spec, method, f"{destination}{path}", guarded_fields, text)
        return
    examples = (
        example
        for arguments in _guess_arguments(spec.when or "", _create_arguments(guarded_fields, text))
        for example in kind.generate_examples(kind.get_spec(spec), arguments, fill_wildcards)
    )
    for example in examples:
        for path in [example.path] if example.path else paths or (kind.default_paths or ())[:1]:
            url = f"{destination}{path}"
            if example.body is None:
                yield from _generate_plain_requests(spec, example.method, url, guarded_fields, text)
            else:
                yield actions.build_request(example.method, url, [("content-type", example.content_type)], example.body)


def _guess_arguments(condition: str, arguments: Any) -> Iterator[Any]:
    """Yield `arguments`, with each GraphQL argument that `condition` reads set to each word of its string literals."""
    paths = list(dict.fromkeys(_GRAPHQL_ARGUMENT.findall(condition)))
    literals = " ".join(match[2] for match in _STRING_LITERAL.finditer(condition))
    words = dict.fromkeys([*re.findall(r"[\w.-]+", literals.replace("[.]", ".")), "drill"])
    for values in product(words, repeat=len(paths)):
        documents = (
            reduce(lambda child, key: {key: child}, reversed(path.split(".")[1:]), cast(Any, value))
            for path, value in sorted(zip(paths, values, strict=True))
        )
        yield _merge_documents(reduce(_merge_documents, documents, {}), arguments)


def _merge_documents(first: Any, second: Any) -> Any:
    if not (isinstance(first, dict) and isinstance(second, dict)):
        return second
    return first | {key: _merge_documents(first.get(key), value) for key, value in second.items()}


def _generate_schema_value(schema: Any, text: str) -> Any:
    """Return a value that probably satisfies the JSON Schema `schema`."""
    if not isinstance(schema, dict):
        return text
    if "const" in schema or schema.get("enum"):
        return schema.get("const", schema.get("enum", [None])[0])
    if fields := schema.get("properties"):
        return {
            name: _generate_schema_value(fields.get(name), text) for name in schema.get("required") or list(fields)[:1]
        }
    defaults: dict[str, Any] = {
        "array": [],
        "boolean": False,
        "object": {},
        **dict.fromkeys(("integer", "number"), schema.get("minimum", 1)),
    }
    return defaults.get(str(schema.get("type")), text[: schema.get("maxLength")])


def _generate_plain_requests(spec: HttpRule, method: str, url: str, guarded_fields: Any, text: str) -> Iterator[Action]:
    if method in ("GET", "HEAD", "DELETE"):
        query = urlencode(
            (guarded_fields if isinstance(guarded_fields, dict) else {}) | ({"q": text} if text else {}), doseq=True
        )
        yield actions.build_request(method, f"{url}?{query}".removesuffix("?"))
    for body in (
        ({"body": text}, _generate_schema_value(spec.schema, text), {}) if method not in ("GET", "HEAD") else ()
    ):
        yield actions.build_request(
            method, url, (), json.dumps(_merge_documents(body, guarded_fields) if guarded_fields else body).encode()
        )
    yield actions.build_request(method, url)


def _create_arguments(guarded_fields: Any, text: str) -> Any:
    call = guarded_fields.get("params", guarded_fields) if isinstance(guarded_fields, dict) else {}
    arguments = _merge_documents({"text": text, "body": text} if text else {}, call.get("arguments", call))
    return {"to": arguments, "text": text} if isinstance(arguments, list) else arguments
