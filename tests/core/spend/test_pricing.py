"""Prices, reservations, and what `decide` refuses under a budget of tokens or cost."""

import random
from datetime import UTC, datetime

import msgspec
import pytest

from outgate.loader.ceilings import apply_ceilings, load_ceiling
from outgate.loader.manifests import decode_manifest
from outgate.model_usage import ModelCall
from outgate.spend.price_table import DATE_PLACEHOLDER
from outgate.spend.pricing import CallPricer
from outgate.spend.reports import ReportedUsage, TokenCounts
from outgate.state import State
from outgate_cli.local_deployment import build_local_envelope
from tests.support.policies import compile_http_policy, decide_request, get_policy_error

NOW = datetime(2027, 1, 1, tzinfo=UTC)
PRESETS = [{"preset": name, "with": {"allowRemote": True}} for name in ("anthropic", "openai", "gemini", "bedrock/v2")]
OWN_PRICE = {"model": "own", "input": "1", "output": 2}


def decide_call(path, body, headers=None, **spec):
    policy = compile_http_policy(*PRESETS, **{"budget": {"cost": 5}} | spec)
    return decide_request(policy, f"POST {path}", body, headers, state=State(epoch=NOW.timestamp()))


def price_document(document, api="anthropic", model="claude-sonnet-4-6", tier="", overrides=()):
    report = ReportedUsage()
    report.add_document(document)
    pricer = CallPricer(overrides, ModelCall(api, (model,), tier), NOW.timestamp())
    return pricer.price_usage(report.get_counts(cache_is_extra=api != "openai"), report.tier, estimated=False)[0]


@pytest.mark.parametrize(
    ("path", "body", "unpriced_name"),
    [
        ("/v1/messages", {"model": "claude-haiku-4-5-20251001"}, None),
        ("/v1/messages", {"model": "claude-haiku-4-5-invented"}, "claude-haiku-4-5-invented"),
        ("/v1/messages", {"model": "claude-haiku-4-5 claude-haiku-4.5"}, "claude-haiku-4-5 "),
        ("/v1/messages", {"model": "claude-haiku-4-5", "speed": "fast"}, "fast"),
        ("/v1/messages", {"model": "claude-haiku-4-5", "fallbacks": [{"model": "next"}]}, "next"),
        ("/v1/messages", {"model": "claude-haiku-4-5", "fallbacks": "default"}, "default fallback"),
        ("/v1/messages", {"model": "claude-haiku-4-5", "tools": [{"type": "advisor_20260301", "model": "x"}]}, "'x'"),
        ("/v1/messages/count_tokens", {"model": "invented"}, None),
        ("/v1/responses", {"model": "gpt-5.4", "service_tier": "priority"}, None),
        ("/v1/responses", {"model": "gpt-5.4", "service_tier": "ultrafast"}, "ultrafast"),
        ("/v1/responses", {"model": "gpt-4o-2099-01-01"}, "gpt-4o-2099-01-01"),
        ("/v1/responses", {"model": "own-2026-01-01"}, None),
        ("/v1/responses", {}, "''"),
        ("/v1/embeddings", {"model": "text-embedding-3-small"}, None),
        ("/v1beta/models/gemini-2.5-pro:generateContent", {}, None),
        ("/v1beta/models/gemini-2.5-pro-ultra:generateContent", {}, "gemini-2.5-pro-ultra"),
        ("/model/us.amazon.nova-pro-v1%3A0/converse", {}, None),
        ("/model/global.anthropic.claude-sonnet-4-6/converse", {}, None),
        ("/model/us.amazon.nova-pro-v1%3A0/converse", {"serviceTier": {"type": "priority"}}, "priority"),
    ],
)
def test_cost_budget_refuses_a_model_or_tier_without_an_exact_price_by_name(path, body, unpriced_name):
    decision = decide_call(path, body, prices=[OWN_PRICE])
    assert decision.reason == ("unpriced-model" if unpriced_name else "rule-allows")
    assert (unpriced_name or "") in decision.detail
    assert decide_call(path, body, budget={"tokens": 1}).effect != "deny"


@pytest.mark.parametrize(
    ("path", "body", "max_output"),
    [
        ("/v1/responses", {"max_output_tokens": 10}, 10),
        ("/v1/responses", {"max_tokens": 10}, 128_000),
        ("/v1/responses", {"max_output_tokens": 10, "messages": [], "max_tokens": 1}, 10),
        ("/v1/chat/completions", {"messages": [], "max_tokens": 1, "max_completion_tokens": 10, "n": 3}, 30),
        ("/v1/chat/completions", {"messages": [], "max_tokens": -1}, 128_000),
        ("/v1/embeddings", {}, 0),
        ("/v1/messages", {"max_tokens": 1, "fallbacks": [{"model": "m", "max_tokens": 9}]}, 9),
        ("/v1beta/models/m:generateContent", {"generation_config": {"maxOutputTokens": "9", "candidate_count": 2}}, 18),
        ("/model/m/converse", {"max_tokens": 1, "inferenceConfig": {"maxTokens": 10}}, 10),
    ],
)
def test_reservation_trusts_only_a_limit_that_the_endpoint_enforces(path, body, max_output):
    assert decide_call(path, body, budget={}).model_call.max_output == max_output


def test_reservation_covers_input_that_the_provider_holds():
    bodies = {"previous_response_id": None}, {"previous_response_id": "resp_1"}, {"input": [{"file_id": "f"}]}
    calls = [decide_call("/v1/responses", body, budget={}).model_call for body in bodies]
    assert [call.max_input > 10**6 for call in calls] == [False, True, True]


def test_gemini_field_mask_is_refused():
    path = "/v1beta/models/gemini-2.5-pro:generateContent"
    for query, headers in (("?fields=candidates", None), ("?%24fields=a", None), ("", {"x-goog-fieldmask": "a"})):
        assert "field mask" in decide_call(path + query, {}, headers).detail


def test_budget_of_tokens_limits_no_other_action():
    policy = compile_http_policy("paths: [/a]", {"preset": "openai"}, budget={"tokens": 0})
    requests = ["GET /a"], ["GET /v1/models"], ["POST /v1/responses", {}]
    assert [decide_request(policy, *request).effect for request in requests] == ["allow", "allow", "deny"]


@pytest.mark.parametrize(
    ("rule", "spec", "expected_message"),
    [
        ({}, {"budget": {"cost": "$5"}}, "budget.cost"),
        ({}, {"budget": {"cost": -1}}, "budget.cost"),
        ({}, {"budget": {"requests": 1, "whenSpent": "approve"}}, "whenSpent applies only to tokens and cost"),
        ({}, {"prices": [{"model": "m", "input": "1"}]}, "output"),
        ({"meter": "openai", "upgrade": True, "class": "read"}, {}, "remove meter"),
    ],
)
def test_invalid_setting_is_named(rule, spec, expected_message):
    assert expected_message in get_policy_error(rule, **spec)


def test_each_iteration_is_priced_by_its_own_model():
    counts = {"input_tokens": 1000, "output_tokens": 100}
    iterations = [counts | {"type": "compaction"}, counts | {"type": "advisor_message", "model": "claude-opus-4-6"}]
    report = ReportedUsage()
    report.add_document({"usage": counts | {"iterations": [*iterations, counts]}})
    pricer = CallPricer((), ModelCall("anthropic", ("claude-sonnet-4-6", "claude-opus-4-6")), NOW.timestamp())
    usage, _ = pricer.price_usage(report.get_counts(cache_is_extra=True), None, estimated=False)
    assert (usage.input, usage.output, usage.microdollars) == (3000, 300, 2 * 4500 + 7500)


def test_tier_that_served_the_call_sets_its_price():
    usage = {"usage": {"input_tokens": 1000}}
    costs = [
        price_document(usage | reported, "openai", "gpt-5.4", requested).microdollars
        for requested, reported in (
            ("priority", {}),
            ("priority", {"service_tier": "default"}),
            ("", {"service_tier": "priority"}),
        )
    ]
    assert costs == [5000, 2500, 5000]


def test_ceiling_overrides_prices_and_lowers_a_cost_budget():
    prices = [OWN_PRICE | {"model": name} for name in ("gpt-5", "gpt-5-2025-08-07")]
    spec = compile_http_policy(PRESETS[1], prices=prices, budget={"cost": "5.50", "whenSpent": "approve"}).spec
    ceiling = {"prices": [OWN_PRICE | {"model": "gpt-5", "input": "7"}], "requiredBudget": {"cost": "5.25"}}
    spec = apply_ceilings(spec, "agents", [load_ceiling("all", ceiling)]).spec
    assert (spec.budget.cost, spec.budget.when_spent) == ("5.25", "deny")
    for model in ("gpt-5", "gpt-5-2025-08-07", "gpt-5-codex"):
        assert price_document({"usage": {"input_tokens": 10}}, "openai", model, "", spec.prices).microdollars == 70


def test_manifest_has_no_field_of_metering_that_would_lock_an_older_sidecar():
    spec = compile_http_policy(*PRESETS, prices=[OWN_PRICE]).spec
    envelope = build_local_envelope(spec)
    manifest = msgspec.json.decode(envelope.manifest)
    assert "prices" not in manifest and not any("meter" in rule for rule in manifest["http"])
    assert msgspec.json.encode(decode_manifest(envelope)) == msgspec.json.encode(spec)


def test_table_is_current_and_agrees_with_its_source_and_reservations_cover_its_costs():
    from genai_prices import Usage, calc_price

    from tools.generate_prices import TABLE_PATH, format_table

    assert TABLE_PATH.read_text() == format_table(), "run make prices"
    generator, providers = random.Random(20), {"gemini": "google", "bedrock": "aws"}
    for line in TABLE_PATH.read_text().splitlines()[1:]:
        api, _, names, _ = line.split("\t")
        model = generator.choice([name for name in names.split() if DATE_PLACEHOLDER not in name])
        size = generator.choice([30_000, 900_000])
        counts = TokenCounts(input=size, output=700, cached=9000, cache_write=5000, cache_write_long=2000)
        pricer = CallPricer((), ModelCall(api, (model,), max_input=size, max_output=700), NOW.timestamp())
        usage = Usage(
            input_tokens=size,
            output_tokens=700,
            cache_read_tokens=9000,
            cache_write_tokens=5000,
            cache_write_1h_tokens=2000,
        )
        expected = calc_price(usage, model, provider_id=providers.get(api, api), genai_request_timestamp=NOW)
        cost = pricer.price_usage([counts], None, estimated=False)[0].microdollars
        assert 0 <= cost - expected.total_price * 10**6 < 1, model
        assert cost <= pricer.compute_upper_bound().microdollars, model
