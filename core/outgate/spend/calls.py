"""Reads from a request which models it calls, and the most tokens that it may use.

Reference: Containment / What a model call reserves

A call reserves a token for each byte of its request, plus its limit on output, or 128,000 tokens without one. Input
that the provider holds, such as a file or an earlier response, adds a million. A compressed document, or a provider's
own loop of tools, can use more, which is counted when the call ends. A Gemini call with a field mask, which could hide
its usage, is refused.
"""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from outgate.model.prices import ModelApi
from outgate.model_usage import ModelCall
from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.matchers.body import create_uninspectable_error, read_body, read_query

# Reserved for a call that sets no limit on its output, and for one whose input the provider already holds.
DEFAULT_MAX_OUTPUT_TOKENS = 128_000
STORED_INPUT_TOKENS = 1_000_000
# Covers the provider's own framing of messages and tools, which is not in the body.
_FRAMING_TOKENS = 1024
MAX_MODELS_PER_CALL = 16
"""Limit: Models that one call names, with fallbacks and advisors. Beyond it, the call is refused with `uninspectable`.
"""
MAX_MODEL_NAME_LENGTH = 256
"""Limit: Characters of a model's name in a record. Beyond it, the name is truncated."""
_MAX_REQUESTED_TOKENS = 10**9

# A path with any other character could be read as a billed endpoint, so it is metered.
_FREE_PATH = re.compile(r"[\w./-]*(?:/messages/count_tokens|/responses/input_tokens|:countTokens)")
_EMBEDDING_PATH = re.compile(r"[\w./-]*(?:/embeddings|:embedContent|:batchEmbedContents)")
_STORED_RESPONSE_PATH = re.compile(r"[\w./-]*/responses/resp_[\w-]+(?:/cancel)?")
_STORED_INPUT_KEYS = frozenset({"file_id", "fileUri", "file_uri", "s3Location", "file_url"})
_STORED_INPUT_FIELDS = ("previous_response_id", "conversation", "cachedContent", "cached_content", "prompt")
_STANDARD_TIERS = frozenset({"", "auto", "default", "standard", "standard_only", "unspecified", "scale", "reserved"})


def normalize_tier(tier: object) -> str:
    """Return the name of a service tier or speed, or an empty string for the standard one."""
    name = str(tier or "")[:64].lower().removeprefix("service_tier_")
    return "" if name in _STANDARD_TIERS else name


def parse_model_call(api: ModelApi, action: HttpAction) -> ModelCall | None:
    """Return None for a request that is not billed. May raise `ActionRefusedError` or `BodyNeededError`."""
    path = action.target.partition("?")[0]
    if api == "openai" and _STORED_RESPONSE_PATH.fullmatch(path):
        return ModelCall(api)
    if action.method in ("GET", "HEAD") or _FREE_PATH.fullmatch(path):
        return None
    if api == "gemini" and (b"x-goog-fieldmask" in action.headers or _has_field_mask(action)):
        raise create_uninspectable_error("its field mask could leave the usage out of the response")
    body = read_body(action)
    fields = body.value if isinstance(body.value, dict) else {}
    models = tuple(str(model)[:MAX_MODEL_NAME_LENGTH] for model in _find_models(api, unquote(path), fields))
    if len(models) > MAX_MODELS_PER_CALL:
        raise create_uninspectable_error(f"it names over {MAX_MODELS_PER_CALL} models")
    has_stored_input = any(map(fields.get, _STORED_INPUT_FIELDS)) or not _STORED_INPUT_KEYS.isdisjoint(body.keys)
    has_stored_input |= "previous_message_id" in _get_object(fields, "thread")
    return ModelCall(
        api,
        models,
        _find_tier(api, action, fields),
        body.size,
        # A token of text is at least one byte.
        max_input=body.size + _FRAMING_TOKENS + STORED_INPUT_TOKENS * has_stored_input,
        max_output=0 if _EMBEDDING_PATH.fullmatch(path) else _find_max_output(api, path, fields),
        is_background=api == "openai" and fields.get("background") is True,
        stream_options=_build_stream_options(fields) if api == "openai" and "messages" in fields else None,
    )


def _has_field_mask(action: HttpAction) -> bool:
    query = read_query(action)
    return any(name.lstrip("$").lower() == "fields" for name in (*query.values, *query.ambiguous_names))


def _find_models(api: ModelApi, path: str, fields: dict[str, Any]) -> Iterator[object]:
    if api == "gemini":
        yield path.partition("/models/")[2].rpartition(":")[0]
    elif api == "bedrock":
        yield path.partition("/model/")[2].rpartition("/")[0]
    else:
        yield fields.get("model") or ""
    yield from (entry["model"] for entry in _list_other_models(fields))
    if fields.get("fallbacks") == "default":
        yield "(the provider's default fallback)"


def _list_other_models(fields: dict[str, Any]) -> list[dict[str, Any]]:
    """Return Anthropic's fallbacks and advisors, each of which may set its own speed and limit."""
    lists = (entries for name in ("fallbacks", "tools") if isinstance(entries := fields.get(name), list))
    return [entry for entries in lists for entry in entries if isinstance(entry, dict) and "model" in entry]


def _get_object(fields: dict[str, Any], name: str) -> dict[str, Any]:
    value = fields.get(name)
    return value if isinstance(value, dict) else {}


def _find_tier(api: ModelApi, action: HttpAction, fields: dict[str, Any]) -> str:
    tiers = [
        fields.get("speed"),
        fields.get("service_tier"),
        *(entry.get("speed") for entry in _list_other_models(fields)),
    ]
    if api == "gemini":
        tiers.append(fields.get("serviceTier"))
    elif api == "bedrock":
        tiers += [
            _get_object(fields, "serviceTier").get("type"),
            _get_object(fields, "performanceConfig").get("latency"),
            _get_object(fields, "additionalModelRequestFields").get("speed"),
            action.headers.get(b"x-amzn-bedrock-service-tier", b"").decode("latin-1"),
            action.headers.get(b"x-amzn-bedrock-performanceconfig-latency", b"").decode("latin-1"),
        ]
    return "+".join(sorted(set(filter(None, map(normalize_tier, tiers)))))


def _find_max_output(api: ModelApi, path: str, fields: dict[str, Any]) -> int:
    """Only a limit that this endpoint enforces counts. If it has several spellings, the highest does."""
    sections, limit_names = [fields, *_list_other_models(fields)], ["max_tokens"]
    if api == "gemini":
        sections = [_get_object(fields, "generationConfig"), _get_object(fields, "generation_config")]
        limit_names = ["maxOutputTokens", "max_output_tokens"]
    elif api == "bedrock" and "/converse" in path:
        sections, limit_names = [_get_object(fields, "inferenceConfig")], ["maxTokens"]
    elif api == "openai":
        is_chat = path.endswith("/completions") and "input" not in fields
        sections = [fields]
        limit_names = ["max_tokens", "max_completion_tokens"] if is_chat else ["max_output_tokens"]

    def find_highest(names: list[str]) -> int:
        return max(_parse_count(section.get(name)) for section in sections for name in names)

    choice_count = find_highest(["n", "candidateCount", "candidate_count"]) or 1
    return min((find_highest(limit_names) or DEFAULT_MAX_OUTPUT_TOKENS) * choice_count, _MAX_REQUESTED_TOKENS)


def _parse_count(value: object) -> int:
    """Return 0 unless `value` is a positive number. Protobuf's JSON also accepts one in a string."""
    try:
        return int(min(max(float(str(value)), 0), _MAX_REQUESTED_TOKENS))
    except ValueError:
        return 0


def _build_stream_options(fields: dict[str, Any]) -> dict[str, Any] | None:
    """A stream of Chat Completions reports its usage only on request."""
    options = _get_object(fields, "stream_options")
    if not fields.get("stream") or options.get("include_usage") is True:
        return None
    return options | {"include_usage": True}
