"""Doctor checks that need no cluster. The cluster tier covers the others."""

import json
from base64 import b64encode
from datetime import timedelta
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from outgate_cli.doctor.certificates import check_certificates
from outgate_cli.main import main
from outgate_operator.certificates import create_ca, issue_certificate
from outgate_review.config import ChannelConfig, ListenConfig, PagerDutyConfig, ReviewConfig, WebhookConfig
from outgate_review.diagnostics import check_review
from tests.support.pki import Pki
from tests.support.prerequisites import reserve_port
from tests.support.upstream import UpstreamServer


@pytest.mark.parametrize("arguments", [["pod"], ["-n", "agents"], ["agents/../x"], ["-n", "a", "b/c"], [""]])
def test_pod_argument_without_namespace_or_valid_name_is_a_usage_error(arguments):
    result = CliRunner().invoke(main, ["doctor", *arguments])
    assert (result.exit_code, "NAMESPACE/POD" in result.stderr) == (2, True)


def test_unreachable_api_server_is_reported_as_one_error(tmp_path):
    cluster = {"name": "a", "cluster": {"server": f"https://127.0.0.1:{reserve_port()}"}}
    config = {"clusters": [cluster], "contexts": [{"name": "a", "context": {"cluster": "a"}}], "current-context": "a"}
    (tmp_path / "config").write_text(json.dumps(config))
    result = CliRunner().invoke(main, ["doctor", f"--kubeconfig={tmp_path}/config"])
    assert (result.exit_code, "cannot reach the API server" in result.stderr) == (1, True)


@pytest.mark.parametrize(
    ("remaining_seconds", "own_ca", "result"),
    [(3600, True, "ok"), (60, True, "warning"), (-60, True, "failed"), (3600, False, "failed")],
)
def test_review_certificate_check_covers_expiry_and_issuer(remaining_seconds, own_ca, result):
    ca = create_ca()
    served = issue_certificate(ca if own_ca else create_ca(), ["review.test"], timedelta(seconds=remaining_seconds))
    api = SimpleNamespace(get_or_none=lambda _: {"data": {"tls.crt": b64encode(served.pem)}})
    checks = check_certificates(api, "outgate-system", {b64encode(ca.pem).decode()})
    assert [check.result for check in checks] == ["ok", result]


async def test_channel_failure_is_reported_without_secrets(tmp_path):
    pki = Pki(tmp_path)
    (tmp_path / "secret").write_text("hunter2")
    (tmp_path / "empty").touch()
    async with UpstreamServer(pki.create_server_context("127.0.0.1")) as hook:

        def make_channel(name, port=hook.port, file="secret", ca=str(pki.file)):
            url = f"https://user:hunter2@127.0.0.1:{port}/hunter2?key=hunter2"
            return ChannelConfig(name, webhook=WebhookConfig(url, str(tmp_path / file), ca))

        pager = PagerDutyConfig(str(tmp_path / "absent"), url=f"https://127.0.0.1:{hook.port}")
        channels = (
            make_channel("sound"),
            make_channel("down", reserve_port()),
            make_channel("strange", ca=None),
            make_channel("empty", file="empty"),
        )
        config = ReviewConfig(
            channels=(*channels, ChannelConfig("pager", pagerduty=pager)), listen=ListenConfig(metrics=reserve_port())
        )
        checks = {check.name: check async for check in check_review(config)}
    assert "hunter2" not in repr(checks)
    assert (checks["channel sound"].result, [request.method for request in hook.requests]) == ("ok", ["HEAD"])
    expected = {"down": "cannot be reached", "strange": "is not trusted", "empty": "is empty", "pager": "No such file"}
    for name, text in expected.items():
        assert (checks[f"channel {name}"].result, text in checks[f"channel {name}"].detail) == ("failed", True)
    assert checks["database"].result == "failed"
