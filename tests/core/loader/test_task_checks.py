import pytest

from outgate.loader.documents import load_spec
from outgate.loader.lint import lint_policy
from outgate.policy.findings import PolicyError

LISTENER = {"port": 8080, "issuer": "https://login.test", "audience": "agent"}
SERVICE = {"inbound": {"http": [LISTENER]}, "session": {"isolation": "perTask"}}
DATABASE = {"name": "db", "hosts": ["db.test:5432"], "class": "write"}
DAILY_BUDGET = {"for": "task", "per": "1d", "write": 1}


@pytest.mark.parametrize(
    ("spec", "expected_message"),
    [
        ({"inbound": {"ports": [8080]}}, "every caller shares its labels"),
        ({"inbound": {"http": [LISTENER]}}, "every caller shares its labels"),
        ({"tcp": [DATABASE], "session": {"task": "required"}}, "can never match"),
        (SERVICE | {"tcp": [DATABASE | {"labels": ["sensitive"]}]}, "every task in the pod would become sensitive"),
        (SERVICE | {"tcp": [DATABASE]}, None),
        (
            SERVICE
            | {"tcp": [DATABASE], "session": {"isolation": "perTask", "task": "required", "tasklessRules": ["db"]}},
            None,
        ),
    ],
)
def test_check_reports_what_has_no_task(spec, expected_message):
    messages = [finding.message for finding in lint_policy(load_spec(spec))]
    assert [expected_message in message for message in messages] == ([True] if expected_message else [])


@pytest.mark.parametrize(
    ("spec", "expected_message"),
    [
        ({"inbound": {"ports": [8080], "http": [LISTENER]}}, "listed twice"),
        ({"inbound": {"http": [LISTENER | {"port": 14801}]}}, "Outgate's own"),
        ({"inbound": {"http": [LISTENER | {"audience": ""}]}}, "is empty"),
        ({"inbound": {"http": [LISTENER | {"summary": "$["}]}}, "not a JSONPath"),
        ({"inbound": {"http": [LISTENER | {"conversation": {}}]}}, "set header, path or body"),
        ({"inbound": {"http": [LISTENER | {"conversation": {"path": "/threads"}}]}}, "ending in"),
        ({"session": {"tasklessRules": ["db"]}}, "not a rule"),
        ({"budgets": [DAILY_BUDGET, DAILY_BUDGET | {"per": "24h"}]}, "merge the two"),
    ],
)
def test_invalid_field_is_named(spec, expected_message):
    with pytest.raises(PolicyError, match=expected_message):
        load_spec(spec)
