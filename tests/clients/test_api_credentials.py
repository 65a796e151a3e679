"""Each API's own client, with a placeholder for its credential, under capture."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import pytest_asyncio

from tests.support import aws, hosted_apis
from tests.support.credentials import generate_unique_name, grant_vault_access
from tests.support.pod import run_pod
from tests.support.prerequisites import require_program

pytestmark = pytest.mark.asyncio(loop_scope="module")

PROGRAMS = Path(__file__).parent / "programs/apis"
NODE_MODULES = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "outgate/api-clients/node_modules"


@pytest.fixture(scope="module")
def apis():
    return hosted_apis.HostedApis()


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def pod(vault, kubernetes, apis):
    path = generate_unique_name()
    datadog_api_key, datadog_application_key = hosted_apis.DATADOG_KEYS.values()
    credentials = {
        "telegram": (hosted_apis.TELEGRAM_TOKEN, {"path": {"prefix": "/bot"}}, "TELEGRAM_TOKEN"),
        "slack": (hosted_apis.SLACK_TOKEN, {"bearer": {}}, "SLACK_BOT_TOKEN"),
        "slack-body": (hosted_apis.SLACK_TOKEN, {"body": {"field": "$.token"}}, None),
        "discord": (hosted_apis.DISCORD_TOKEN, {"header": {"name": "authorization", "prefix": "Bot "}}, None),
        "gateway": (hosted_apis.DISCORD_TOKEN, {"message": {"field": "$.d.token"}}, "DISCORD_TOKEN"),
        "dd-api": (datadog_api_key, {"header": {"name": "dd-api-key"}}, "DD_API_KEY"),
        "dd-app": (datadog_application_key, {"header": {"name": "dd-application-key"}}, "DD_APP_KEY"),
        "stripe": (hosted_apis.STRIPE_KEY, {"basic": {"secretAsUsername": True}}, None),
        "google": (apis.format_google_key_file(), {"google": {"scopes": [hosted_apis.GOOGLE_SCOPE]}}, "GOOGLE_API_KEY"),
        "registry": (hosted_apis.REGISTRY_PASSWORD, {"basic": {"username": "robot"}}, None),
        "sts": ("base-secret-key", {"aws": {"service": "sts", "region": "eu-west-1"}}, None),
    }
    secret_fields = {name: secret for name, (secret, _, _) in credentials.items()}
    vault.put_secret(path, access_key="AKIATESTONLYBASEKEYS", **secret_fields)
    post, bucket = {"methods": ["POST"], "class": "write"}, "reports.s3.eu-west-1.amazonaws.com"
    slack = {"with": {"channels": ["C0001"]}, "accepts": ["untrusted"]}

    def build_rule(name, host, **fields):
        return {"name": name, "hosts": [host], "credential": name, **fields}

    spec = {
        "serviceAccounts": [path],
        "vault": {"role": path},
        "credentials": [
            {"name": name, "vault": {"mount": "kv", "path": path, "key": name}, "inject": inject}
            | ({"env": variable} if variable else {})
            for name, (_, inject, variable) in credentials.items()
        ],
        "http": [
            build_rule("telegram", "api.telegram.org", paths=["/bot*/sendMessage"], **post),
            *({"name": name, "preset": name, "credential": "slack", **slack} for name in ("slack-read", "slack-post")),
            build_rule("slack-body", "slack.test", **post),
            build_rule("discord", "discord.com"),
            build_rule("gateway", "gateway.discord.gg", upgrade=True, **{"class": "write"}),
            build_rule("datadog", "api.datadoghq.com", credential=["dd-api", "dd-app"]),
            build_rule("stripe", "api.stripe.com"),
            build_rule("google", "storage.googleapis.com"),
            build_rule("registry", "auth.registry.test", issuedTokens={"hosts": ["registry.test"]}),
            build_rule("sts", "sts.eu-west-1.amazonaws.com", issuedTokens={"hosts": [bucket]}, **post),
            {"name": "with-issued-tokens", "hosts": ["registry.test", bucket]},
        ],
    }
    grant_vault_access(vault, spec)
    async with run_pod(spec, vault=kubernetes.create_vault_link(vault, path)) as pod:
        pod.external.extra_hosts.update(apis.handlers)
        await pod.external.serve(443, apis.handle, pod.pki.create_server_context(*apis.handlers))
        yield pod
        assert " ERROR " not in pod.log.read_text()
        assert '"no-rule"' not in pod.log.read_text()


async def run_node_client(pod, name, *arguments):
    if not NODE_MODULES.exists():
        pytest.skip("needs the API clients that tests/setup.sh installs")
    if not (pod.home / "node_modules").exists():
        (pod.home / "node_modules").symlink_to(NODE_MODULES)
    program = shutil.copy(PROGRAMS / f"{name}.mjs", pod.home)
    return (await pod.check_output(require_program("node"), program, *arguments)).strip()


@pytest.mark.parametrize(
    ("command", "expected_output"),
    [
        (["telegram"], "hello"),
        (["slack"], "hello & goodbye"),
        (["slack", "https://slack.test/api/"], "hello & goodbye"),
        (["discord"], "agent"),
        (["datadog"], "latency"),
        (["google"], "reports"),
    ],
    ids=["path", "slack-presets", "body", "message", "two-headers", "google"],
)
async def test_javascript_client_authenticates(pod, command, expected_output):
    assert await run_node_client(pod, *command) == expected_output


async def test_curl_authenticates_with_the_key_as_user_name(pod):
    output = await pod.check_output("curl", "-fsS", "-u", "placeholder:", "https://api.stripe.com/v1/balance")
    assert json.loads(output) == {"object": "balance"}


async def test_revoked_access_token_is_replaced_after_one_401(pod, apis):
    command = "curl", "-sS", "-o", "/dev/null", "-w", "%{http_code}", "https://storage.googleapis.com/"
    statuses = [await pod.check_output(*command)]
    apis.tokens.clear()
    statuses += [await pod.check_output(*command) for _ in range(2)]
    assert statuses == ["200", "401", "200"]


async def test_skopeo_uses_a_registry_token_that_it_never_has(pod, apis):
    output = await pod.check_output(require_program("skopeo"), "list-tags", "docker://registry.test/acme/widget")
    assert json.loads(output)["Tags"] == ["v1"]
    token_response = json.loads(await pod.check_output("curl", "-fsS", "https://auth.registry.test/token"))
    assert token_response["token"] == token_response["access_token"] not in apis.tokens


async def test_boto3_uses_sts_keys_that_it_never_has(pod):
    output = await pod.check_output(
        sys.executable, PROGRAMS / "assume_role.py", env={"AWS_DEFAULT_REGION": "eu-west-1"}
    )
    assert output.startswith("report ")
    assert not any(value in output for value in aws.KEYS.values())
