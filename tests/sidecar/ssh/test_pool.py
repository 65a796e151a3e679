import asyncssh
import pytest

from outgate import events
from outgate.secret import Secret
from outgate_sidecar.credentials.backend_factories import create_vault_backend_with_token
from tests.support.prerequisites import reserve_port, wait_until
from tests.support.sidecar import start_sidecar
from tests.support.sshd import HOST, USER, Sshd, SshFixture, export_public_key, get_shared_sshd
from tests.support.upstream import serve_script
from tests.support.vault import vault_fixture  # noqa: F401


@pytest.mark.parametrize("kind", ["ssh-ed25519", "ecdsa-sha2-nistp256", "ssh-rsa"])
async def test_any_one_of_three_host_keys_may_be_the_pinned_one(box, kind):
    box.apply_rules(box.build_rule(commands=["true"], hostKeys=[export_public_key(box.sshd.host_keys[kind])]))
    assert await box.run_ssh("true") == (0, b"", b"")


@pytest.mark.parametrize(
    ("field", "kind"), [("hostKeys", "ssh-ed25519"), ("hostKeys", "ecdsa-sha2-nistp384"), ("hostCAs", "ssh-ed25519")]
)
async def test_a_wrong_pin_is_refused_even_when_another_rule_has_logged_in(box, field, kind):
    wrong_key_fields = {"hostKeys": None, field: [export_public_key(asyncssh.generate_private_key(kind))]}
    box.apply_rules(
        box.build_rule("right", commands=["true"]), box.build_rule("wrong", commands=["id"], **wrong_key_fields)
    )
    assert (await box.run_ssh("true"))[0] == 0
    login_count = box.sshd.count_in_log("Accepted publickey")
    status, stdout, stderr = await box.run_ssh("id")
    assert (status, stdout, box.sshd.count_in_log("Accepted publickey")) == (126, b"", login_count)
    assert stderr.startswith(b"outgate: upstream-untrusted: The host key of box.test")
    assert (await box.proxy.get_events(events.Outcome))[-1].fault == "upstream-untrusted"


async def test_host_ca_is_trusted_only_for_certificate_principals(box):
    hosts = [f"{name}:{box.sshd.port}" for name in (HOST, "other.test")]
    box.apply_rules(
        box.build_rule(commands=["true"], hosts=hosts, hostKeys=None, hostCAs=[export_public_key(box.sshd.host_ca)])
    )
    assert await box.run_ssh("true") == (0, b"", b"")
    assert b"upstream-untrusted" in (await box.run_ssh("true", "-oHostName=other.test"))[2]


async def test_audit_mode_runs_no_unmatched_command_with_the_credential(box):
    box.apply_rules(box.build_rule(commands=["uptime"]), mode="audit")
    status, _, stderr = await box.run_ssh("true")
    assert (status, b"no-rule" in stderr) == (126, True)


@pytest.mark.parametrize("sent", [b"", b"SSH-2.0-Gone\r\n"])
async def test_upstream_close_during_handshake_is_reported(box, sent):
    async def close_after_banner(reader, writer):
        writer.write(sent)
        await reader.readline()

    async with serve_script(close_after_banner) as port:
        box.apply_rules(box.build_rule(commands=["true"], hosts=[f"{HOST}:{port}"]))
        status, _, stderr = await box.proxy.run_command("ssh", "-p", port, box.login, "true")
    assert status == 126
    assert b"upstream-failed" in stderr
    assert b"during the SSH handshake" in stderr


async def test_a_closed_port_and_a_refused_login_each_name_their_cause(box):
    port = reserve_port()
    box.apply_rules(
        box.build_rule(commands=["true"], hosts=[f"{HOST}:{port}", f"{HOST}:{box.sshd.port}"], credential=None)
    )
    assert b"Cannot connect" in (await box.proxy.run_command("ssh", "-p", port, box.login, "true"))[2]
    assert f"refused the login of {USER} with no credential".encode() in (await box.run_ssh("true"))[2]


async def test_a_lost_connection_is_reported_never_rerun_and_then_replaced(box, tmp_path):
    box.apply_rules(box.build_rule(anyCommand=True))
    assert (await box.run_ssh("true"))[0] == 0
    status, _, stderr = await box.run_ssh(f"echo ran >> {tmp_path}/count; kill -KILL $PPID")
    assert (status, (tmp_path / "count").read_text()) == (126, "ran\n")
    assert b"may have run" in stderr
    assert await box.run_ssh("echo back") == (0, b"back\n", b"")


async def test_concurrent_commands_succeed_with_max_sessions_1(tmp_path):
    sshd = Sshd("MaxSessions 1")
    async with start_sidecar(tmp_path, {}, secrets=sshd.secrets) as proxy:
        box = SshFixture(proxy, sshd)
        box.apply_rules(box.build_rule(commands=["cat"], stdin=True))
        async with await box.connect() as client:
            processes = [await client.create_process("cat") for _ in range(3)]
            for process in processes:
                process.stdin.write("up\n")
            assert [await process.stdout.readline() for process in processes] == ["up\n"] * 3
    sshd.stop()


async def test_a_password_logs_in_and_is_masked_across_packets(tmp_path):
    password, host_key = "correct-horse-battery", asyncssh.generate_private_key("ssh-ed25519")

    class Server(asyncssh.SSHServer):
        def password_auth_supported(self):
            return True

        def validate_password(self, username, candidate):
            return candidate == password

    async def echo(process):
        process.stdout.write("x" * (32768 - 5) + f" {password}\n")
        process.stderr.write(password)
        process.exit(0)

    credential = {"name": "key", "vault": {"mount": "kv", "path": "a", "key": "b"}, "inject": {"sshPassword": {}}}
    async with (
        asyncssh.listen(
            "127.0.0.1", 0, server_factory=Server, server_host_keys=[host_key], process_factory=echo
        ) as upstream,
        start_sidecar(tmp_path, {}, secrets={"key": password}) as proxy,
    ):
        box = SshFixture(proxy, get_shared_sshd())
        rule = box.build_rule(
            commands=["show"], hosts=[f"{HOST}:{upstream.get_port()}"], hostKeys=[export_public_key(host_key)]
        )
        box.apply_rules(rule, credentials=[credential])
        status, stdout, stderr = await proxy.run_command("ssh", "-p", upstream.get_port(), box.login, "show")
    assert (status, stdout.lstrip(b"x"), stderr) == (0, b" " + b"*" * len(password) + b"\n", b"*" * len(password))


async def test_signal_and_exit_signal_are_relayed(box):
    # OpenSSH delivers no signal to a session of root's.
    async def exit_on_signal(process):
        process.stdout.write("up\n")
        try:
            await process.stdin.read()
        except asyncssh.SignalReceived as received:
            process.exit_with_signal(received.signal)

    host_key, authorized = box.sshd.host_keys["ssh-ed25519"], str(box.sshd.directory / "authorized")
    async with asyncssh.listen(
        "127.0.0.1", 0, server_host_keys=[host_key], authorized_client_keys=authorized, process_factory=exit_on_signal
    ) as upstream:
        box.apply_rules(box.build_rule(commands=["wait"], stdin=True, hosts=[f"{HOST}:{upstream.get_port()}"]))
        async with await box.connect(upstream.get_port()) as client:
            process = await client.create_process("wait")
            await process.stdout.readline()
            process.send_signal("INT")
            assert (await process.wait()).exit_signal[0] == "INT"
        await box.proxy.sidecar._dispatcher.ssh.services.pool.close()


async def test_a_certificate_from_vault_logs_in_and_names_the_session(vault, tmp_path):
    sshd = get_shared_sshd()
    vault.mount("ssh-front", "ssh")
    ca = vault.write("ssh-front/config/ca", generate_signing_key=True, key_type="ssh-ed25519")
    sshd.user_cas.write_text(ca["data"]["public_key"])
    role = {"key_type": "ca", "allow_user_certificates": True, "allowed_users": USER, "allow_user_key_ids": True}
    vault.write("ssh-front/roles/deploy", **role)
    backend = create_vault_backend_with_token(vault.address, Secret(vault.token.encode()))
    async with start_sidecar(tmp_path, {}, backend=backend) as proxy:
        box = SshFixture(proxy, sshd)
        credential = {"name": "key", "vault": {"mount": "ssh-front", "signRole": "deploy"}}
        box.apply_rules(box.build_rule(commands=["echo *"]), credentials=[credential])
        assert await box.run_ssh("echo in") == (0, b"in\n", b"")
        [session] = await box.review.list_sessions()
    await wait_until(lambda: sshd.count_in_log(f"ID outgate:{session['id']}"))
