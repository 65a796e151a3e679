"""The usage that a provider reports in one JSON document of a response, in the formats of all four APIs."""

from collections.abc import Iterator
from typing import Any

import msgspec

from outgate.spend.calls import MAX_MODEL_NAME_LENGTH, normalize_tier

# Far above any real call, and low enough that sums fit the database's integers.
_MAX_REPORTED_TOKENS = 10**10


class TokenCounts(msgspec.Struct, frozen=True):
    """One model's share of a call. The fields after `input` and `output` are parts of those, except `searches`."""

    model: str = ""
    input: int = 0
    output: int = 0
    cached: int = 0
    cache_write: int = 0
    cache_write_long: int = 0
    audio_input: int = 0
    reasoning: int = 0
    media_output: int = 0
    searches: int = 0


def _get_value(document: Any, *keys: str) -> Any:
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document


def _get_count(document: Any, *keys: str) -> int:
    value = _get_value(document, *keys)
    return min(value, _MAX_REPORTED_TOKENS) if type(value) is int and value > 0 else 0


def _get_items(document: Any, key: str) -> list[Any]:
    items = _get_value(document, key)
    return items if isinstance(items, list) else []


def _get_model(document: Any) -> str:
    return str(_get_value(document, "model") or _get_value(document, "modelVersion") or "")[:MAX_MODEL_NAME_LENGTH]


class ReportedUsage:
    """Merges the documents of one response. Counts are cumulative, so a later one replaces an earlier one.

    `is_final` says that the counts are those of the whole call, and `has_failed` that a stream reported an error.
    `has_stopped` says that a background response has failed or was cancelled. `tier` is None
    unless the provider stated it.
    """

    def __init__(self) -> None:
        self.response_id = self.model = ""
        self.tier: str | None = None
        self.is_final = self.has_failed = self.has_stopped = False
        self._usage: dict[str, Any] = {}

    def add_document(self, document: Any) -> None:
        """Only the envelope of `document` is read, so a model's output cannot forge any."""
        is_start = _get_value(document, "type") == "message_start"
        document = _get_value(document, "message" if is_start else "response") or document
        self.has_failed |= _get_value(document, "type") == "error" or bool(_get_value(document, "error"))
        self.has_stopped = _get_value(document, "status") in ("failed", "cancelled")
        self.response_id = self.response_id or str(_get_value(document, "id") or "")[:256]
        usage = _get_value(document, "usage") or _get_value(document, "usageMetadata")
        if not isinstance(usage, dict):
            return
        self._usage |= {name: value for name, value in usage.items() if value is not None}
        self.model = _get_model(document) or self.model
        tier = usage.get("speed") or usage.get("serviceTier") or document.get("service_tier")
        if tier := tier or _get_value(document, "serviceTier", "type"):
            self.tier = normalize_tier(tier)
        choices = _get_items(document, "choices") + _get_items(document, "candidates")
        self.is_final = (
            not is_start
            and document.get("status") not in ("queued", "in_progress")
            and all(_get_value(choice, "finish_reason") or _get_value(choice, "finishReason") for choice in choices)
        )

    def get_counts(self, *, cache_is_extra: bool) -> list[TokenCounts]:
        """With `cache_is_extra`, as in Anthropic's format, `input_tokens` leaves out cached input."""
        usage = self._usage
        if not usage:
            return []
        if "inputTokens" in usage:
            return [_parse_converse_usage(usage, self.model)]
        if "promptTokenCount" in usage:
            return [_parse_gemini_usage(usage, self.model)]
        return (
            list(_parse_anthropic_usage(usage, self.model))
            if cache_is_extra
            else [_parse_openai_usage(usage, self.model)]
        )


def _parse_anthropic_usage(usage: dict[str, Any], model: str) -> Iterator[TokenCounts]:
    """`iterations` also has what the totals leave out: compaction, advisors, and attempts before a fallback."""
    for index, iteration in enumerate(_get_items(usage, "iterations") or [usage]):
        cached = _get_count(iteration, "cache_read_input_tokens")
        cache_write = _get_count(iteration, "cache_creation_input_tokens")
        totals = None if index else usage
        yield TokenCounts(
            _get_model(iteration) or model,
            input=_get_count(iteration, "input_tokens") + cached + cache_write,
            output=_get_count(iteration, "output_tokens"),
            cached=cached,
            cache_write=cache_write,
            cache_write_long=_get_count(iteration, "cache_creation", "ephemeral_1h_input_tokens"),
            reasoning=_get_count(totals, "output_tokens_details", "thinking_tokens"),
            searches=_get_count(totals, "server_tool_use", "web_search_requests"),
        )


def _parse_openai_usage(usage: dict[str, Any], model: str) -> TokenCounts:
    is_chat = "prompt_tokens" in usage
    input_name, output_name = ("prompt_tokens", "completion_tokens") if is_chat else ("input_tokens", "output_tokens")
    input_details, output_details = usage.get(f"{input_name}_details"), usage.get(f"{output_name}_details")
    input_count = _get_count(usage, input_name)
    return TokenCounts(
        model,
        input=input_count,
        # Some compatible servers count reasoning only in the total.
        output=max(_get_count(usage, output_name), _get_count(usage, "total_tokens") - input_count),
        cached=_get_count(input_details, "cached_tokens"),
        cache_write=_get_count(input_details, "cache_write_tokens"),
        audio_input=_get_count(input_details, "audio_tokens"),
        reasoning=_get_count(output_details, "reasoning_tokens"),
        media_output=_get_count(output_details, "audio_tokens"),
    )


def _parse_gemini_usage(usage: dict[str, Any], model: str) -> TokenCounts:
    def count_modalities(key: str, *modalities: str) -> int:
        items = _get_items(usage, key)
        return sum(_get_count(item, "tokenCount") for item in items if _get_value(item, "modality") in modalities)

    reasoning = _get_count(usage, "thoughtsTokenCount")
    return TokenCounts(
        model,
        input=_get_count(usage, "promptTokenCount") + _get_count(usage, "toolUsePromptTokenCount"),
        output=_get_count(usage, "candidatesTokenCount") + reasoning,
        cached=_get_count(usage, "cachedContentTokenCount"),
        audio_input=count_modalities("promptTokensDetails", "AUDIO"),
        reasoning=reasoning,
        media_output=count_modalities("candidatesTokensDetails", "AUDIO", "IMAGE"),
    )


def _parse_converse_usage(usage: dict[str, Any], model: str) -> TokenCounts:
    cached, cache_write = _get_count(usage, "cacheReadInputTokens"), _get_count(usage, "cacheWriteInputTokens")
    long_writes = (item for item in _get_items(usage, "cacheDetails") if _get_value(item, "ttl") == "1h")
    return TokenCounts(
        model,
        input=_get_count(usage, "inputTokens") + cached + cache_write,
        output=_get_count(usage, "outputTokens"),
        cached=cached,
        cache_write=cache_write,
        cache_write_long=sum(_get_count(item, "inputTokens") for item in long_writes),
    )
