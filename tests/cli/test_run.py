"""`outgate run` as a subprocess. Each run starts a review service, so each test makes several assertions."""

import asyncio
import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from outgate_cli.main import main
from outgate_cli.task_files import load_task
from tests.support.prerequisites import OUTGATE, require_program, wait_until
from tests.support.upstream import UpstreamServer

# Prints each signal that it receives, and exits on SIGTERM.
SIGNAL_PRINTER = """
import os, signal
signals = {signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGTERM}
signal.pthread_sigmask(signal.SIG_BLOCK, signals)
print("ready", signal.getsignal(signal.SIGHUP).name, flush=True)
while (received := signal.sigwait(signals)) != signal.SIGTERM:
    print(signal.Signals(received).name, flush=True)
signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)
os.kill(os.getpid(), signal.SIGTERM)
"""


def write_policy(**spec):
    document = {"apiVersion": "outgate.dev/v1alpha1", "kind": "AgentPolicy", "metadata": {"name": "trial"}}
    Path("policy.yaml").write_text(json.dumps(document | {"spec": {"serviceAccounts": ["agent"], **spec}}))


@pytest.fixture(autouse=True)
def temp_directory(tmp_path, monkeypatch):
    """The TMPDIR in which the run stores its keys."""
    monkeypatch.chdir(tmp_path)
    (temp_directory := tmp_path / "temp_directory").mkdir()
    monkeypatch.setenv("TMPDIR", str(temp_directory))
    write_policy()
    return temp_directory


def start_run(*arguments, wrapper=(), **options):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [*wrapper, OUTGATE, "run", "-f", "policy.yaml", *arguments]
    return subprocess.Popen(command, text=True, start_new_session=True, **pipes | options)


async def test_child_inherits_streams_sets_exit_status_and_receives_no_secret(tmp_path, temp_directory, monkeypatch):
    monkeypatch.setenv("VAULT_ADDR", "http://127.0.0.1:1")
    monkeypatch.setenv("VAULT_TOKEN", "vault-token-value")
    monkeypatch.setenv("no_proxy", "*")
    (tmp_path / "secrets.yaml").write_text("api: api-secret-value\n")
    (tmp_path / "task.yaml").write_text("params: {ticket: 0123}\n")
    async with UpstreamServer() as upstream:
        url = f"http://127.0.0.1:{upstream.port}"
        credential = {"name": "api", "vault": {"mount": "secret", "path": "a", "key": "t"}, "inject": {"bearer": {}}}
        rule = {"name": "read", "hosts": [url], "paths": ["/{task.ticket}"], "credential": "api"}
        write_policy(vault={"role": "trial"}, credentials=[credential], http=[rule])
        curl = require_program("curl")
        script = f"cat; {curl} -s {url}/0123; {curl} -so /dev/null -w ' %{{http_code}}' {url}/83; env >env; exit 7"
        process = start_run("--secrets=secrets.yaml", "--task=task.yaml", "--", "sh", "-c", script)
        out, err = await asyncio.to_thread(process.communicate, "typed ")
    assert (process.returncode, out) == (7, "typed ok 403"), err
    assert "not confined" in err and f"refused GET {url}/83 (no-rule)" in err
    assert [(request.target, request.headers["authorization"]) for request in upstream.requests] == [
        ("/0123", "Bearer api-secret-value")
    ]
    child_environment = (tmp_path / "env").read_text()
    assert "HTTPS_PROXY=" in child_environment
    assert not [
        word for word in ("VAULT_ADDR", "vault-token-value", "api-secret-value") if word in child_environment + err
    ]
    assert not list(temp_directory.iterdir())


def test_signals_are_forwarded_and_child_exit_closes_the_chain(temp_directory):
    with start_run("--state=state", "--", sys.executable, "-c", SIGNAL_PRINTER, wrapper=["nohup"]) as process:
        assert process.stdout.readline() == "ready SIG_IGN\n"
        process.send_signal(signal.SIGHUP)
        for number in (signal.SIGINT, signal.SIGUSR1):
            process.send_signal(number)
            assert process.stdout.readline() == f"{number.name}\n"
        process.terminate()
        assert process.communicate()[0] == ""
    assert process.returncode == 128 + signal.SIGTERM
    assert not list(temp_directory.iterdir())
    exported = CliRunner().invoke(main, ["audit", "export", "--state=state"]).stdout
    assert CliRunner().invoke(main, ["audit", "verify", "-", "--key=state/audit.pub"], input=exported).exit_code == 0


def test_ctrl_c_at_a_terminal_reaches_the_command_once():
    keyboard, terminal = pty.openpty()
    # The first terminal that a session leader opens becomes its controlling terminal. stdin stays a pipe.
    wrapper = ["sh", "-c", f'exec "$@" 9<>{os.ttyname(terminal)}', "sh"]
    with start_run("--", sys.executable, "-c", SIGNAL_PRINTER, wrapper=wrapper) as process:
        assert process.stdout.readline().startswith("ready")
        # Stop the parent first: a duplicate SIGINT would be merged with one that is still pending.
        process.send_signal(signal.SIGSTOP)
        os.write(keyboard, b"\x03")
        assert process.stdout.readline() == "SIGINT\n"
        process.send_signal(signal.SIGCONT)
        process.terminate()
        assert process.communicate()[0] == ""
    os.close(keyboard)
    os.close(terminal)


async def test_signal_during_startup_skips_child_and_deletes_keys(temp_directory):
    with start_run("--", "echo", "ran") as process:
        await wait_until(lambda: list(temp_directory.glob("outgate-*")))
        process.terminate()
        assert process.communicate()[0] == ""
    assert process.returncode == 128 + signal.SIGTERM
    assert not list(temp_directory.iterdir())


@pytest.mark.parametrize(("word", "status"), [("no-such-program", 127), ("./policy.yaml", 126)])
def test_spawn_failure_exits_with_shell_status(word, status):
    with start_run("--", word) as process:
        out, err = process.communicate()
    assert (process.returncode, out) == (status, "")
    assert f'cannot run "{word}"' in err


@pytest.mark.parametrize(
    ("option", "text", "expected"),
    [
        ("--resolve=api.test", "", "NAME=ADDRESS"),
        ("--resolve=api.test=", "", "NAME=ADDRESS"),
        ("--upstream-proxy=https://proxy.test", "", "http://HOST:PORT"),
        ("--upstream-proxy=http://proxy.test:port", "", "http://HOST:PORT"),
        ("--upstream-proxy=http://", "", "http://HOST:PORT"),
        ("--policy=other", "", 'no policy "other"'),
        ("--state=input_file", "", "is a file"),
        ("--secrets=absent", "", "does not exist"),
        ("--secrets=input_file", "api: [hunter2", "not valid YAML"),
        ("--secrets=/dev/zero", "", "1 MiB"),
        ("--task=/dev/zero", "", "8 MiB"),
        ("--task=input_file", "", "0 documents"),
        ("--task=input_file", "maxclass: read", "maxClass"),
        ("--file=input_file", "kind: AgentPolicy", "not a valid policy"),
    ],
)
def test_a_bad_option_or_file_is_named_and_nothing_runs(tmp_path, option, text, expected):
    (tmp_path / "input_file").write_text(text)
    result = CliRunner().invoke(main, ["run", "-f", "policy.yaml", option, "touch", "ran"], catch_exceptions=False)
    assert result.exit_code in (1, 2) and result.stdout == ""
    assert expected in result.stderr and "hunter2" not in result.stderr
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("address", ["127.0.0.1:8200", "http://127.0.0.1:port"])
def test_a_bad_address_of_vault_is_named(address):
    environment = {"VAULT_ADDR": address, "VAULT_TOKEN": "hunter2"}
    result = CliRunner().invoke(main, ["run", "-f", "policy.yaml", "true"], env=environment, catch_exceptions=False)
    assert result.exit_code == 1 and "VAULT_ADDR is not a URL" in result.stderr


def test_task_with_bom_and_crlf_preserves_literal_parameters(tmp_path):
    (tmp_path / "task.yaml").write_bytes(b"\xef\xbb\xbfparams:\r\n  a: 0123\r\n  b: 7\r\n  c: 1:30\r\n")
    assert load_task(tmp_path / "task.yaml").params == {"a": "0123", "b": 7, "c": "1:30"}


def test_records_of_a_run_whose_review_died_are_saved_for_import():
    script = "echo ready; read _; curl -s http://refused.test/after-the-kill"
    with start_run("--state", "state", "--", "sh", "-c", script) as run:
        run.stdout.readline()
        review_pid = Path(f"/proc/{run.pid}/task/{run.pid}/children").read_text().split()[0]
        os.kill(int(review_pid), signal.SIGKILL)
        _, errors = run.communicate()
    import_arguments = errors.partition("run: outgate ")[2].splitlines()[0].split()
    assert CliRunner().invoke(main, import_arguments).exit_code == 0
    assert "after-the-kill" in CliRunner().invoke(main, ["audit", "show", "--state", "state"]).output
