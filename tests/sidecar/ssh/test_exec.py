import asyncio
import hashlib
import json
import os
import shlex

import asyncssh
import paramiko
import pytest

from outgate import events
from outgate_sidecar.ssh import server, transcript
from tests.support.prerequisites import OUTGATE, require_program, wait_until
from tests.support.sshd import KEY, USER

PIPE = asyncio.subprocess.PIPE


async def test_an_allowed_command_runs_with_no_key_or_prompt_and_is_recorded(box):
    box.apply_rules(box.build_rule(commands=["echo *"]))
    assert await box.run_ssh("echo 'a  b' c") == (0, b"a  b c\n", b"")
    [intent], [outcome] = await box.proxy.get_events(events.Intent), await box.proxy.get_events(events.Outcome)
    assert intent.target == f"ssh {box.login}:{box.sshd.port} echo 'a  b' c"
    assert (intent.rule, intent.credential, outcome.status, outcome.received) == ("box", "key", 0, 7)
    assert (await box.proxy.get_events(events.Labelled))[0].labels.keys() == {"untrusted"}


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("touch {}", "no-rule"),
        ("echo a; touch {}", "no-rule"),
        ("echo $(touch {})", "no-rule"),
        ("echo > {}", "no-rule"),
        ("touch {}\necho 'open", "malformed"),
        ("touch {} " + "a" * 40_000, "too-large"),
    ],
    ids=lambda value: value[:20],
)
async def test_a_refused_command_gets_its_reason_and_126_and_reaches_no_server(box, tmp_path, command, reason):
    box.apply_rules(box.build_rule(commands=["echo *"]))
    login_count = box.sshd.count_in_log("Accepted publickey")
    status, stdout, stderr = await box.run_ssh(command.format(tmp_path / "ran"))
    assert (status, stdout) == (126, b"")
    assert stderr.startswith(f"outgate: {reason}: ".encode())
    assert stderr.count(b"\n") == 1
    assert (box.sshd.count_in_log("Accepted publickey"), (tmp_path / "ran").exists()) == (login_count, False)
    assert [event.reason for event in await box.proxy.get_events(events.Refused)] == [reason]


async def test_streams_and_exit_status_are_relayed_in_sequential_and_parallel_runs(box):
    box.apply_rules(box.build_rule(anyCommand=True, stdin=True))
    login_count = box.sshd.count_in_log("Accepted publickey")
    async with await box.connect() as client:
        for index in range(100):
            result = await client.run("cat; echo err >&2; exit 7", input=f"in {index}")
            assert (result.exit_status, result.stdout, result.stderr) == (7, f"in {index}", "err\n")
    assert box.sshd.count_in_log("Accepted publickey") == login_count + 1
    for _ in range(5):
        runs = [box.run_ssh("cat; echo err >&2; exit 7", input=b"in") for _ in range(20)]
        assert set(await asyncio.gather(*runs)) == {(7, b"in", b"err\n")}


async def test_command_ends_when_the_client_closes_its_stdout(box):
    box.apply_rules(box.build_rule(anyCommand=True))
    pipeline = f"ssh -n {box.port_option} {box.login} 'while echo y; do sleep 0.05; done' | head -1"
    async with asyncio.timeout(30):
        assert (await box.proxy.run_command("sh", "-c", pipeline))[:2] == (0, b"y\n")


async def test_each_channel_of_a_multiplexed_connection_is_its_own_action(box, tmp_path_factory):
    box.apply_rules(box.build_rule(commands=["echo *"]))
    path = tmp_path_factory.mktemp("m") / "s"
    master = asyncio.create_task(box.run_ssh(None, "-MN", "-S", str(path)))
    await wait_until(path.exists)
    assert await box.run_ssh("echo one", "-S", str(path)) == (0, b"one\n", b"")
    assert (await box.run_ssh("id", "-S", str(path)))[0] == 126
    assert await box.run_ssh("echo two", "-S", str(path)) == (0, b"two\n", b"")
    await box.run_ssh(None, "-S", str(path), "-O", "exit")
    await master
    assert len(await box.proxy.get_events(events.Intent)) == 2


async def test_input_is_refused_unless_rule_sets_stdin(box):
    box.apply_rules(box.build_rule(commands=["cat"]))
    async with await box.connect() as client:
        result = await client.run("cat", input="words")
        assert result.stdout == ""
        assert "stdin: true" in result.stderr
    assert await box.run_ssh("cat") == (0, b"", b"")
    box.apply_rules(box.build_rule(commands=["cat"], stdin=True))
    assert await box.run_ssh("cat", input=b"words") == (0, b"words", b"")


@pytest.fixture
def sent_signals(monkeypatch):
    """Record the signals sent to the server and send none, as if it ignored them. OpenSSH may, for root."""
    signals = []
    monkeypatch.setattr(asyncssh.SSHClientChannel, "send_signal", lambda _, signal: signals.append(signal))
    return signals


async def test_refused_input_does_not_send_eof_to_command(box, tmp_path, sent_signals):
    box.apply_rules(box.build_rule(anyCommand=True))
    # `timeout` exits with 124 if `cat` is still waiting for its input.
    command = f"echo up; timeout 1 cat; echo $? >{tmp_path}/new; mv {tmp_path}/new {tmp_path}/status"
    async with await box.connect() as client:
        process = await client.create_process(command)
        await process.stdout.readline()
        process.stdin.write("late")
        process.stdin.write_eof()
        result = await process.wait()
    assert (result.exit_status, result.stdout, sent_signals) == (126, "", ["KILL"])
    assert "Set stdin: true" in result.stderr
    await wait_until((tmp_path / "status").exists)
    assert (tmp_path / "status").read_text() == "124\n"


async def test_a_command_whose_input_a_lock_interrupts_is_killed(box, sent_signals):
    box.apply_rules(box.build_rule(commands=["cat"], stdin=True))
    async with await box.connect() as client:
        process = await client.create_process("cat")
        process.stdin.write("partial\n")
        await process.stdout.readline()
        box.apply_rules(box.build_rule(commands=["cat"], stdin=True), locked=True)
        assert ((await process.wait()).exit_status, sent_signals) == (126, ["KILL"])


@pytest.mark.parametrize("command", ["tee {}", "cat > {}", "cd / && /bin/dd of={}", "sh -c 'cat - >{}'"])
async def test_late_input_does_not_truncate_the_remote_file(box, tmp_path, command):
    box.apply_rules(box.build_rule(anyCommand=True))
    backup = tmp_path / "backup"
    backup.write_text("old")
    ssh_command = shlex.join(["ssh", box.port_option, box.login, command.format(backup)])
    status, _, stderr = await box.proxy.run_command("sh", "-c", f"(sleep 1; echo new) | {ssh_command}")
    assert (status, backup.read_text()) == (126, "old")
    assert b"stdin: true" in stderr


async def test_a_command_runs_with_an_idle_or_empty_stdin(box, tmp_path):
    box.apply_rules(box.build_rule(anyCommand=True))
    async with await box.connect() as client:
        process = await client.create_process(f"echo up | tee {tmp_path}/log")
        assert ((await process.wait()).stdout, process.exit_status) == ("up\n", 0)
    assert await box.run_ssh(f"tee {tmp_path}/log", "-n") == (0, b"", b"")
    assert (tmp_path / "log").read_text() == ""


async def test_only_listed_variables_reach_the_server(box):
    box.apply_rules(box.build_rule(commands=["env"], env=["LC_*"]))
    _, stdout, stderr = await box.run_ssh("env", "-oSetEnv=LC_X=kept BASH_ENV=/dropped GIT_PROTOCOL=version=2")
    assert b"LC_X=kept" in stdout
    assert b"BASH_ENV" not in stdout
    assert b"GIT_PROTOCOL" not in stdout
    assert stderr == b"outgate: the command runs without BASH_ENV, which its rule does not list in env\n"


async def test_too_many_variables_are_refused(box):
    box.apply_rules(box.build_rule(commands=["env"], env=["V*"]))
    async with await box.connect() as client:
        result = await client.run("env", env={f"V{n}": "x" for n in range(server.MAX_VARIABLES + 1)})
    assert (result.exit_status, result.stderr[:18]) == (126, "outgate: too-large")


async def test_agent_and_x11_forwarding_are_not_relayed(box, tmp_path_factory):
    box.apply_rules(box.build_rule(commands=["env"]))
    path = tmp_path_factory.mktemp("a") / "s"
    agent = await asyncio.create_subprocess_exec(require_program("ssh-agent"), "-D", "-a", path, stdout=PIPE)
    try:
        await wait_until(path.exists)
        status, stdout, _ = await box.run_ssh("env", "-A", "-Y", env={"SSH_AUTH_SOCK": str(path), "DISPLAY": ":77"})
    finally:
        agent.terminate()
        await agent.wait()
    assert status == 0
    assert b"SSH_AUTH_SOCK" not in stdout
    assert b"DISPLAY" not in stdout


async def test_a_terminal_needs_pty_and_a_resize_reaches_the_server(box):
    box.apply_rules(box.build_rule(anyCommand=True, stdin=True))
    status, _, stderr = await box.run_ssh("tty", "-tt")
    assert status == 126
    assert b"pty: true" in stderr
    box.apply_rules(box.build_rule(anyCommand=True, stdin=True, pty=True))
    async with await box.connect() as client:
        process = await client.create_process("stty size; read a; stty size", term_type="xterm", term_size=(80, 24))
        assert await process.stdout.readline() == "24 80\r\n"
        process.change_terminal_size(132, 50)
        process.stdin.write("\n")
        assert "50 132" in (await process.wait()).stdout


async def test_a_shell_needs_any_command_and_is_recorded(box):
    box.apply_rules(box.build_rule(commands=["*"], stdin=True, pty=True))
    assert (await box.run_ssh(None, "-tt", input=b"exit 3\n"))[0] == 126
    box.apply_rules(box.build_rule(anyCommand=True, pty=True))
    status, stdout, _ = await box.run_ssh(None, "-tt", input=b"echo $((6 * 7)); exit 3\n")
    assert status == 3
    transcript_events = await box.proxy.get_events(events.Transcribed)
    assert "".join(event.text for event in transcript_events if event.stream == "input") == "echo $((6 * 7)); exit 3\n"
    assert "".join(event.text for event in transcript_events if event.stream == "output") == stdout.decode()
    assert b"42" in stdout


async def test_transcript_limit_delivers_output_and_refuses_input(box, monkeypatch, tmp_path):
    monkeypatch.setattr(transcript, "MAX_TRANSCRIPT_BYTES", 1000)
    box.apply_rules(box.build_rule(anyCommand=True))
    status, stdout, _ = await box.run_ssh(None, "-T", input=b"seq 9000\n")
    assert (status, stdout[-5:]) == (0, b"9000\n")
    transcript_events = await box.proxy.get_events(events.Transcribed)
    assert sum(len(event.text) for event in transcript_events if event.stream == "output") <= 1000
    assert transcript_events[-1].stream == "note"
    status, _, stderr = await box.run_ssh(None, "-T", input=b"\n" * 1000 + f"touch {tmp_path}/ran\n".encode())
    assert (status, (tmp_path / "ran").exists()) == (126, False)
    assert b"too-large" in stderr


async def test_held_command_prints_notice_and_receives_buffered_input_after_approval(box):
    box.apply_rules(box.build_rule(commands=["cat", "tr *"], stdin=True, effect="approve"))
    data = b"a" * 3_000_000
    command_task = asyncio.create_task(box.run_ssh("tr 'a' \"b\"", input=data))
    card = await box.review.wait_for_card()
    details = dict(map(tuple, card["details"]))
    assert (details["host"], details["port"], details["user"]) == ("box.test", str(box.sshd.port), USER)
    assert (details["command"], card["credential"]) == ("tr 'a' \"b\"", "key")
    assert await box.proxy.get_events(events.Intent) == []
    await box.review.submit_vote(card["id"])
    assert await command_task == (0, b"b" * len(data), f"outgate: waiting for approval {card['id']}\n".encode())

    second_task = asyncio.create_task(box.run_ssh("tr 'a' \"b\""))
    await box.review.submit_vote((await box.review.wait_for_card())["id"], "deny", "not now")
    status, _, stderr = await second_task
    assert status == 126
    assert b"approval-denied" in stderr
    assert b"not now" in stderr


async def test_held_command_does_not_run_after_client_disconnects(box, tmp_path):
    box.apply_rules(box.build_rule(commands=["touch *"]), credentials=[KEY | {"approval": "everyUse"}])
    async with await box.connect() as client:
        await client.create_process(f"touch {tmp_path}/ran")
        card = await box.review.wait_for_card()
    await wait_until(lambda: not box.proxy.sidecar._dispatcher.ssh.channel_tasks)
    await box.review.submit_vote(card["id"])
    await wait_until(lambda: box.proxy.get_events(events.Answered))
    assert (await box.proxy.get_events(events.Intent), (tmp_path / "ran").exists()) == ([], False)


async def test_held_command_does_not_run_after_close_queued_behind_input(box, tmp_path):
    box.apply_rules(box.build_rule(commands=["tee *"], stdin=True, effect="approve"))
    async with await box.connect() as client:
        process = await client.create_process(f"tee {tmp_path}/ran")
        process.stdin.write("a" * 600_000)
        card = await box.review.wait_for_card()
        process.close()
        await process.wait_closed()
        await box.review.submit_vote(card["id"])
        [outcome] = await wait_until(lambda: box.proxy.get_events(events.Outcome))
    assert (outcome.fault, (tmp_path / "ran").exists()) == ("agent-gone", False)


async def test_lock_aborts_running_command(box):
    box.apply_rules(box.build_rule(commands=["cat"], stdin=True))
    async with await box.connect() as client:
        process = await client.create_process("cat")
        process.stdin.write("one\n")
        assert await process.stdout.readline() == "one\n"
        await box.review.lock()
        result = await process.wait()
    assert (result.exit_status, result.stderr[:15]) == (126, "outgate: locked")
    assert [event.fault for event in await box.proxy.get_events(events.Outcome)] == ["locked"]


async def test_a_key_that_the_server_echoes_is_masked(box):
    box.apply_rules(box.build_rule(commands=["cat *"]))
    file = box.sshd.directory / "echo"
    file.write_text(box.sshd.secrets["key"])
    status, stdout, _ = await box.run_ssh(f"cat {file}")
    assert (status, len(stdout)) == (0, file.stat().st_size)
    assert all(line.encode() not in stdout for line in box.sshd.secrets["key"].splitlines()[2:-2])


async def test_large_output_with_rekeying_and_slow_reader_is_intact_and_buffers_are_bounded(box, tmp_path):
    size = 64 * 2**20
    data = os.urandom(2**20) * 64
    (tmp_path / "data").write_bytes(data)
    # The copy shows how much the server has sent, and so counts what waits in asyncssh as well.
    (copy := tmp_path / "copy").touch()
    box.apply_rules(box.build_rule(anyCommand=True))
    arguments = ["ssh", box.port_option, "-n", "-oRekeyLimit=1M", box.login, f"tee {copy} < {tmp_path}/data"]
    process = await asyncio.create_subprocess_exec(*arguments, env=box.proxy.get_environment(), stdout=PIPE)
    [context] = await wait_until(lambda: set(box.proxy.sidecar.gate.open_actions))
    digest, read_bytes, sidecar_buffered_bytes, total_buffered_bytes = hashlib.sha256(), 0, 0, 0
    while chunk := await process.stdout.read(2**18):
        digest.update(chunk)
        await asyncio.sleep(0.01)
        read_bytes += len(chunk)
        sidecar_buffered_bytes = max(sidecar_buffered_bytes, context.received_bytes - read_bytes)
        total_buffered_bytes = max(total_buffered_bytes, copy.stat().st_size - read_bytes)
    assert (await process.wait(), digest.digest()) == (0, hashlib.sha256(data).digest())
    assert sidecar_buffered_bytes < size // 8
    assert total_buffered_bytes < size // 4


async def test_large_window_without_reads_does_not_cause_unbounded_buffering(box):
    box.apply_rules(box.build_rule(commands=["head -c * *"]))
    async with await box.connect() as client:
        await client.create_process("head -c 200000000 /dev/zero", window=2**31, encoding=None)
        client._transport.pause_reading()
        [context] = await wait_until(lambda: set(box.proxy.sidecar.gate.open_actions))
        received_bytes = -1
        while received_bytes != context.received_bytes or not received_bytes:
            received_bytes = context.received_bytes
            await asyncio.sleep(0.3)
        client.abort()
    assert received_bytes < 40_000_000


@pytest.mark.parametrize("disabled", [[], ["aes128-gcm@openssh.com", "aes256-gcm@openssh.com"]], ids=["new", "old"])
async def test_paramiko_runs_command_with_new_and_old_ciphers(box, disabled):
    box.apply_rules(box.build_rule(anyCommand=True, stdin=True))
    client_socket = await box.open_tunnel()

    def run_cat():
        with paramiko.Transport(client_socket, disabled_algorithms={"ciphers": disabled}) as transport:
            transport.start_client()
            transport.auth_password(USER, "a placeholder")
            channel = transport.open_session()
            channel.exec_command("cat; exit 7")
            channel.sendall(b"in")
            channel.shutdown_write()
            return channel.makefile().read(), channel.recv_exit_status()

    assert await asyncio.to_thread(run_cat) == (b"in", 7)


async def test_channel_over_limit_is_refused_until_another_closes(box, monkeypatch):
    monkeypatch.setattr(server, "MAX_CHANNELS", 2)
    box.apply_rules(box.build_rule(commands=["cat"], stdin=True))
    async with await box.connect() as client:
        processes = [await client.create_process("cat") for _ in range(2)]
        with pytest.raises(asyncssh.ChannelOpenError, match="too-many"):
            await client.create_process("cat")
        await processes[0].communicate("x")
        await wait_until(lambda: len(box.proxy.sidecar._dispatcher.ssh.channel_tasks) == 1)
        assert (await client.run("cat", input="y")).stdout == "y"


async def test_connection_over_limit_is_refused_with_reason(box, monkeypatch):
    monkeypatch.setattr(server, "MAX_CONNECTIONS", 1)
    box.apply_rules(box.build_rule(commands=["true"]))
    async with await box.connect():
        reader, _ = await box.proxy.connect(f"box.test:{box.sshd.port}")
        assert b"outgate: too-many" in await reader.readline()


async def test_another_subsystem_is_refused(box):
    box.apply_rules(box.build_rule(anyCommand=True))
    status, _, stderr = await box.run_ssh("netconf", "-s")
    assert (status, stderr) == (126, b"outgate: no-rule: No rule can permit a subsystem other than sftp.\n")


async def test_outgate_run_puts_ssh_through_the_sidecar(box, tmp_path):
    rule = box.build_rule(hosts=[f"localhost:{box.sshd.port}"], commands=["echo *"])
    spec = {"vault": {"role": "test"}, "credentials": [KEY], "ssh": [rule]}
    policy = {"apiVersion": "outgate.dev/v1alpha1", "kind": "AgentPolicy", "metadata": {"name": "p"}, "spec": spec}
    (tmp_path / "policy.yaml").write_text(json.dumps(policy))
    (tmp_path / "secrets.yaml").write_text(json.dumps(box.sshd.secrets))
    ssh = shlex.join(["ssh", box.port_option, f"{USER}@localhost"])
    arguments = ["run", "-f", "policy.yaml", "--secrets", "secrets.yaml", "--", "sh", "-c", f"{ssh} echo hi; {ssh} id"]
    process = await asyncio.create_subprocess_exec(OUTGATE, *arguments, cwd=tmp_path, stdin=PIPE, stdout=PIPE)
    assert ((await process.communicate())[0], process.returncode) == (b"hi\n", 126)


async def test_connections_and_channels_show_in_the_metrics(box):
    box.apply_rules(box.build_rule(commands=["cat"], stdin=True))
    async with await box.connect() as client:
        process = await client.create_process("cat")
        process.stdin.write("up\n")
        await process.stdout.readline()
        samples = {event.name: event for metric in box.proxy.sidecar.gate.metrics.collect() for event in metric.samples}
    for name in ("connections", "channels", "upstream_connections"):
        assert samples[f"outgate_ssh_{name}"].value == 1
    assert samples["outgate_decisions_total"].labels["protocol"] == "ssh"
