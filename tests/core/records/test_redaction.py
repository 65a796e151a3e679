import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outgate.records.redaction import (
    REDACTED,
    redact_command,
    redact_excerpt,
    redact_target,
    redact_value,
)

RANDOM = "q7Zp2LmX9vB4nR8sK1tY6wC3"
# Concatenated, so that secret scanners do not flag this file.
GITHUB, JWT = "ghp" + "_" + RANDOM, "ey" + "JhbGciOiJIUzI1NiJ9.e30.c2ln"


def parse_marked_text(marked_text):
    """Return the input and the expected output for text whose secret is enclosed in «»."""
    before, _, remainder = marked_text.partition("«")
    secret, _, after = remainder.partition("»")
    return before + secret + after, before + (secret and REDACTED) + after


@pytest.mark.parametrize(
    "marked_text",
    [
        "/search?q=flaky+tests&page=2&per_page=100&author=ann&keyword=x&max_tokens=5",
        "/repos/acme/widget/commits/9f2c41d07be3a6589f2c41d07be3a6589f2c41d0",
        "/pay?to=GB29NWBK60161331926819",
        "/packages/sk-learn-compatible-estimators",
        "/a?access_token=«hunter2»&b=1",
        "/a?b=1&apiKey=«hunter2»",
        "/a?x%2Dapi%2Dkey=«hunter2»",
        "/a?X-Amz-Signature=«abc»",
        "/callback?code=«abc»&state=1",
        f"/a?anything=«{RANDOM}»",
        f"/a?«{RANDOM}»",
        "/a?next=«https%3A%2F%2Fb.test%2F%3Ftoken%3Dhunter2»",
        f"GET https://api.test/v1/«{GITHUB}»/items",
        f"/verify/«{JWT}»",
        f"/«bot123456789:{RANDOM}abcdefghijk»/sendMessage",
        f"/services/«T01234567/B01234567/{RANDOM}»",
    ],
)
def test_only_secrets_are_redacted_from_target(marked_text):
    text, recorded = parse_marked_text(marked_text)
    assert redact_target(text) == recorded


@pytest.mark.parametrize(
    "marked_text",
    [
        "systemctl restart billing-api",
        "git checkout 9f2c41d07be3a6589f2c41d07be3a6589f2c41d0",
        "vault token lookup",
        "mkdir -p /srv/app",
        "docker login --password-stdin --username ann",
        "ssh deploy@billing.test:2222 uptime",
        "deploy --token «hunter2» --env prod",
        "deploy --api-key=«hunter2» now",
        "deploy --password «'two words'» now",
        "PGPASSWORD=«hunter2» psql",
        "env A=1 DB_PASS=«hunter2» run",
        "mysql -u root -p«hunter2» shop",
        "sshpass -p «hunter2» ssh b",
        "curl -s -u ann:«hunter2» https://b.test",
        "curl -H 'Authorization: Bearer «hunter2»' https://b.test",
        """curl -d '{"password": «"hunter2"»}' https://b.test""",
        "curl 'https://b.test/?a=1&sig=«hunter2»'",
        "psql postgres://ann:«hunter2»@db/shop",
        f"echo «{GITHUB}» > file",
        "-----BEGIN PRIVATE KEY-----«\nMC4CAQAwBQYDK2VwBCIEIA\n»-----END PRIVATE KEY-----",
    ],
)
def test_only_secrets_are_redacted_from_command(marked_text):
    text, recorded = parse_marked_text(marked_text)
    assert redact_command(text) == recorded


@pytest.mark.parametrize(
    "command",
    ['x --token "$(reboot)"', "x --token=`reboot`", "TOKEN=a;reboot", "x --key a|reboot", "x 'key=' ; reboot ; x ''"],
)
def test_secret_name_does_not_redact_embedded_command(command):
    assert "reboot" in redact_command(command)


def test_secret_with_truncated_name_is_redacted_from_excerpt():
    assert redact_excerpt(f'ket": "{RANDOM}", "mail": "a@b.test"') == f'ket": "{REDACTED}", "mail": "a@b.test"'


def test_headers_are_redacted_by_name_and_by_value():
    public_headers = {"content-type": "application/json", "user-agent": "curl/8.5.0"}
    secret = {"authorization": "Basic YTpi", "cookie": "a=b", "x-api-key": "k", "x-other": RANDOM}
    assert [redact_value(*header) for header in (public_headers | secret).items()] == [
        *public_headers.values(),
        *[REDACTED] * 4,
    ]


@given(st.text("ab /=&?-:'\"@", max_size=20), st.text("ab /=&?-:'\"@", max_size=20))
def test_token_is_redacted_in_any_context(before, after):
    text = f"{before} {GITHUB} {after}"
    assert RANDOM not in redact_target(text) + redact_command(text) + redact_value("x", text)


@pytest.mark.parametrize(
    "unit", ["a", "a=", "?a", "?a=", "://", "key='", "mysql ", "sk-", "eyJ", "1", " ", "--key ", "a:", "key=", "key:'"]
)
def test_repetitive_text_is_redacted_in_linear_time(unit):
    """Quadratic time would be minutes."""
    started, text = time.process_time(), unit * (200_000 // len(unit))
    redact_command(text), redact_target("/?" + text)
    assert time.process_time() - started < 5
