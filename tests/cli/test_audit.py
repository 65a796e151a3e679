"""`outgate audit` on the state directory of a real `outgate run`."""

import asyncio
import json
import stat
import sys
from types import SimpleNamespace

import pytest
import yaml
from click.testing import CliRunner

from outgate import events
from outgate_cli.main import main
from tests.support.records import make_read_intent, verify_export
from tests.support.review import run_outgate
from tests.support.review_sidecar import FakeSidecar
from tests.support.sidecar import EmbeddedReview
from tests.support.upstream import UpstreamServer

AGENT = """
import sys, urllib.request, contextlib
for path, body in (("/tickets/91", None), ("/notes", b"hello"), ("/admin", b"x")):
    with contextlib.suppress(OSError):
        urllib.request.urlopen(sys.argv[1] + path, body)
"""


def invoke_audit(*arguments):
    result = CliRunner().invoke(main, ["audit", *map(str, arguments)], catch_exceptions=False)
    return result.exit_code, result.stdout, result.stderr


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("audit")
    status, public, _ = invoke_audit("keygen", directory / "auditor.key")
    assert status == 0
    (directory / "review.yaml").write_text(yaml.safe_dump({"audit": {"auditors": [public], "reviewReads": True}}))
    (directory / "auditor.pub").write_text(public)

    async def run():
        async with UpstreamServer() as upstream:
            url = f"http://127.0.0.1:{upstream.port}"
            notes = {"name": "notes", "hosts": [url], "methods": ["POST"], "paths": ["/notes"], "class": "write"}
            spec = {"serviceAccounts": ["a"], "http": [{"name": "tickets", "hosts": [url]}, notes]}
            policy = {"apiVersion": "outgate.dev/v1alpha1", "kind": "AgentPolicy", "metadata": {"name": "p"}}
            (directory / "p.yaml").write_text(yaml.safe_dump(policy | {"spec": spec}))
            options = (
                "-f",
                directory / "p.yaml",
                "--state",
                directory / "state",
                "--review-config",
                directory / "review.yaml",
            )
            assert (await run_outgate("run", *options, "--", sys.executable, "-c", AGENT, url))[:2] == (0, "")
        return url, await run_outgate("audit", "export", "--state", directory / "state")

    url, (status, export, _) = asyncio.run(run())
    assert status == 0
    (directory / "export").write_text(export)
    state, key = ("--state", directory / "state"), ("--key", directory / "state/audit.pub")
    return SimpleNamespace(directory=directory, url=url, export=export, state=state, key=key)


def test_export_of_closed_session_verifies_and_contains_no_plaintext(finished_run):
    assert verify_export(finished_run.export.encode(), finished_run.key[1].read_bytes()).unclosed == 0
    status, out, _ = invoke_audit("verify", finished_run.directory / "export", *finished_run.key)
    assert (status, "No session is missing" in out) == (0, True)
    assert "tickets" not in finished_run.export
    assert invoke_audit("key", *finished_run.state)[1] == finished_run.key[1].read_text()
    (finished_run.directory / "crlf").write_bytes(finished_run.export.replace("\n", "\r\n").encode())
    report = json.loads(invoke_audit("verify", finished_run.directory / "crlf", *finished_run.key, "--json")[1])
    assert (report["verified"], report["chains"]) == (True, 1)
    assert (
        invoke_audit("verify", finished_run.directory / "export", *finished_run.key, "--includes", report["ledger"])[0]
        == 0
    )


def test_verify_exits_1_with_cause_on_tampering_or_usage_error(finished_run):
    directory, lines = finished_run.directory, finished_run.export.splitlines(keepends=True)
    (directory / "dropped").write_text("".join(lines[:6] + lines[7:]))
    (directory / "cut").write_text("".join(lines[:6]) + lines[6][:50])
    for arguments, cause in (
        ((directory / "dropped", *finished_run.key), "missing: record 3 is missing"),
        ((directory / "cut", *finished_run.key), "cut: the line where record 3 belongs is cut short"),
        ((directory / "state/review.db", *finished_run.key), "not what `outgate audit export` prints"),
        ((directory / "export", *finished_run.key, "--includes", "0a" * 32), "rolled back"),
        ((directory / "export", "--key", directory / "auditor.pub"), "but holds an auditor's public key"),
        ((directory / "export", "--key", directory / "p.yaml"), "must hold review's public key"),
        ((directory / "export",), "Missing option '--key'"),
        ((directory / "nothing", *finished_run.key), "No such file"),
    ):
        status, out, err = invoke_audit("verify", *arguments)
        assert (status, out, cause in err) == (1, "", True), err
    assert json.loads(invoke_audit("verify", directory / "dropped", *finished_run.key, "--json")[1])["seq"] == 3


def test_show_and_search_output_is_equal_for_every_record_source(finished_run):
    identity, file = (
        ("--identity", finished_run.directory / "auditor.key"),
        ("--file", finished_run.directory / "export", *finished_run.key),
    )
    sources = (
        finished_run.state,
        (*finished_run.state, *identity),
        (*file, *identity),
        (*file, "--identity", finished_run.directory / "state/review.key"),
    )
    [timeline] = {invoke_audit("show", "--json", *source)[1] for source in sources}
    session = json.loads(timeline)[0]["session"]
    [text] = {invoke_audit("show", session, "--journal", "activity", *source)[1] for source in sources}
    assert [line.split()[3:] for line in text.splitlines() if line[0] != " "] == [
        ["allowed", "GET", f"{finished_run.url}/tickets/91"],
        ["allowed", "POST", f"{finished_run.url}/notes"],
        ["refused", "POST", f"{finished_run.url}/admin"],
    ]
    assert "rule=notes  class=write" in text and "status=200  sent=5  received=2" in text
    for query, path in ((["/TICKETS/91", "--class", "read"], "/tickets/91"), (["--decision", "refused"], "/admin")):
        [matches] = {invoke_audit("search", *query, "--since", "1h", "--json", *source)[1] for source in sources}
        assert [entry["event"]["target"].endswith(path) for entry in json.loads(matches)] == [True]
    assert json.loads(invoke_audit("search", "--until", "2020-01-01", "--json", *finished_run.state)[1]) == []


def test_wrong_key_modified_export_and_unknown_session_report_their_cause(finished_run):
    directory = finished_run.directory
    assert invoke_audit("keygen", directory / "other.key")[0] == 0
    assert stat.S_IMODE((directory / "other.key").stat().st_mode) == 0o600
    (directory / "changed").write_text(finished_run.export.replace('"seq":3,"time":1', '"seq":3,"time":2'))
    for arguments, cause in (
        (("keygen", directory / "auditor.key"), "exists"),
        (("show", *finished_run.state, "--identity", directory / "other.key"), "no record is sealed to"),
        (("show", *finished_run.state, "--identity", directory / "auditor.pub"), "must hold an auditor's private key"),
        (
            ("search", "--file", directory / "changed", *finished_run.key, "--identity", directory / "auditor.key"),
            "record 3 was",
        ),
        (("show", "--file", directory / "export"), "needs --key"),
        (("show", "nope", *finished_run.state), "nope"),
        (("export", "-n", "nope", *finished_run.state), "no records to export"),
        (("search", "--since", "soon", *finished_run.state), "write an age"),
    ):
        status, _, err = invoke_audit(*arguments)
        assert (status > 0, cause in err) == (True, True), err


def test_unclosed_chain_exits_2_and_control_characters_are_escaped(tmp_path):
    async def run():
        async with EmbeddedReview(tmp_path) as review:
            sidecar = await FakeSidecar().connect(review.url, (tmp_path / "sidecar.token").read_text())
            await sidecar.record_events(
                make_read_intent("/\x1b[2J\n\u202e\x9b"), events.Transcribed(1, "input", "\x1b]0;x\x07\r\n")
            )
            await sidecar.close()

    asyncio.run(run())
    (tmp_path / "export").write_text(invoke_audit("export", "--state", tmp_path)[1])
    status, out, _ = invoke_audit("verify", tmp_path / "export", "--key", tmp_path / "audit.pub")
    assert (status, "no closing record after record 2" in out) == (2, True)
    for options in ((), ("--json",)):
        out = invoke_audit("show", "--state", tmp_path, *options)[1]
        assert "[2J" in out and out.replace("\n", "").isprintable()
