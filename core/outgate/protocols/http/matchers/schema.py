"""The `schema` condition: a JSON Schema that the body must satisfy."""

from collections.abc import Iterator
from typing import Any

import jsonschema_rs

from outgate.action import ActionPart
from outgate.policy.findings import FindingCollector
from outgate.policy.validation import suggest_correction
from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.matchers.body import (
    create_merge_refusal,
    create_uninspectable_error,
    read_body,
    read_evaluated_body,
    read_unevaluated_query,
)
from outgate.protocols.http.matchers.normalization import KeySet, create_key_variant_error
from outgate.state import State

_DIALECT = "https://json-schema.org/draft/2020-12/schema"
_SUBSCHEMA_KEYWORDS = (
    "additionalProperties allOf anyOf contains else if items not oneOf prefixItems propertyNames then "
    "unevaluatedItems unevaluatedProperties"
)
_SCHEMA_MAP_KEYWORDS = "$defs definitions dependentSchemas patternProperties properties"
_OTHER_KEYWORDS = (
    "$anchor $comment $dynamicAnchor $dynamicRef $id $ref $schema const default dependentRequired deprecated "
    "description enum examples exclusiveMaximum exclusiveMinimum format maxContains maxItems maxLength maxProperties "
    "maximum minContains minItems minLength minProperties minimum multipleOf pattern required title type uniqueItems"
)
_KEYWORDS = f"{_SUBSCHEMA_KEYWORDS} {_SCHEMA_MAP_KEYWORDS} {_OTHER_KEYWORDS}".split()


def _find_evaluated_keys(schema: Any, report: FindingCollector) -> Iterator[str]:
    """Yield the keys that `schema` names, and report unknown keywords, which a validator would silently ignore."""
    if isinstance(schema, list):
        for index, item in enumerate(schema):
            yield from _find_evaluated_keys(item, report.for_field(index))
    for keyword, value in schema.items() if isinstance(schema, dict) else ():
        if keyword not in _KEYWORDS:
            report.for_field(keyword).add_error(
                f'"{keyword}" is not a keyword that is enforced; {suggest_correction(keyword, _KEYWORDS)}'
            )
        elif keyword == "$schema" and value != _DIALECT:
            report.for_field(keyword).add_error(
                f'"{value}" is not JSON Schema 2020-12, the only dialect in use; remove it'
            )
        elif keyword in _SCHEMA_MAP_KEYWORDS.split() and isinstance(value, dict):
            for name, item in value.items():
                yield from _find_evaluated_keys(item, report.for_field(keyword, name))
        elif keyword in _SUBSCHEMA_KEYWORDS.split():
            yield from _find_evaluated_keys(value, report.for_field(keyword))
        if keyword in ("properties", "dependentSchemas", "dependentRequired") and isinstance(value, dict):
            yield from value
        if keyword in ("required", "dependentRequired", "propertyNames"):
            yield from _find_strings(value)


def _find_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _find_strings(item)


class SchemaCondition:
    reads_body = reads_call = True

    def __init__(self, schema: dict[str, Any], query_keys: KeySet, report: FindingCollector) -> None:
        """`query_keys` are the query parameters that the rule's `when` evaluates."""
        self._query_keys = query_keys
        self._keys = KeySet(_find_evaluated_keys(schema, report))
        self._description = f" ({schema['description']})" if "description" in schema else ""
        try:
            self._validator = jsonschema_rs.validator_for(
                schema,
                validate_formats=True,
                ignore_unknown_formats=False,
                pattern_options=jsonschema_rs.RegexOptions(),
                offline=True,
            )
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            report.for_field(*getattr(error, "instance_path", ())).add_error(
                f"this is not a usable schema ({str(error).splitlines()[0]}); "
                "follow JSON Schema 2020-12, with no remote $ref and no look-around in patterns"
            )

    def reads_key(self, key: str) -> bool:
        return key in self._keys

    def reads_query_parameter(self, name: str, in_json: bool) -> bool:
        return False

    def evaluate(self, action: HttpAction, path: str, part: ActionPart | None, state: State) -> bool:
        body = read_evaluated_body(action, self._keys, self._query_keys)
        try:
            valid = self._validator.is_valid(body.value)
            if any(
                self._validator.is_valid(variant) != valid
                for variant in self._keys.generate_variants(body.value, body.keys)
            ):
                raise create_key_variant_error()
            if query := read_unevaluated_query(action, self._query_keys):
                fields = body.value if isinstance(body.value, dict) else {}
                if self._validator.is_valid(fields | query) != self._validator.is_valid(fields):
                    raise create_merge_refusal(query, "query")
        except ValueError:
            raise create_uninspectable_error("its body contains a lone surrogate or a number out of range") from None
        return valid

    def describe_mismatch(self, action: HttpAction) -> str:
        location = ""
        try:
            self._validator.validate(read_body(action).value)
        except jsonschema_rs.ValidationError as error:
            location = f' at "/{"/".join(map(str, error.instance_path))[:200]}"'
            # Any other value could be sensitive, and a refusal is recorded.
            if error.instance_path[-1:] in (["type"], ["model"]) and isinstance(error.instance, str):
                location += f", which is {error.instance[:64]!a}"
        except ValueError:
            pass
        return f"has a schema{self._description} that the body fails{location}"
