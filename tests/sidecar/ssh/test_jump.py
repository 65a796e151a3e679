"""Jump hosts, keyboard-interactive logins and pipelines, with OpenSSH's client."""

import functools

import asyncssh
import pytest

from outgate.secret import Secret
from outgate_sidecar.credentials.backend_factories import create_vault_backend_with_token
from tests.core.loader.test_ceilings import HOST_KEY, apply_ceiling_specs
from tests.support.prerequisites import wait_until
from tests.support.sidecar import start_sidecar
from tests.support.sshd import HOST, KEY, USER, Sshd, SshFixture, export_public_key, get_shared_sshd
from tests.support.vault import vault_fixture  # noqa: F401

JUMP_KEY = {"name": "jump", "vault": {"mount": "kv", "path": "jump"}}
get_jump_sshd = functools.cache(Sshd)


@pytest.fixture
async def run_through_jump_host(tmp_path, monkeypatch):
    monkeypatch.setenv("SHELL", "/bin/sh")
    target, bastion = get_shared_sshd(), get_jump_sshd()
    async with start_sidecar(tmp_path, {}, secrets=target.secrets | {"jump": bastion.secrets["key"]}) as proxy:
        box = SshFixture(proxy, target)
        box.login = f"{USER}@localhost"

        async def run_command(command, jump_fields=(), **rule_fields):
            jump = {
                "host": f"{HOST}:{bastion.port}",
                "user": USER,
                "credential": "jump",
                "hostKeys": [export_public_key(bastion.host_keys["ssh-ed25519"])],
            }
            fields = {"hosts": [f"localhost:{target.port}"], "commands": ["echo *"], "jump": jump | dict(jump_fields)}
            box.apply_rules(box.build_rule(**fields | rule_fields), credentials=[KEY, JUMP_KEY])
            return await box.run_ssh(command)

        yield run_command


async def test_command_on_target_is_evaluated_and_sent_through_jump_host(run_through_jump_host):
    login_count = get_jump_sshd().count_in_log("Accepted publickey")
    assert b"no-rule" in (await run_through_jump_host("id"))[2]
    assert get_jump_sshd().count_in_log("Accepted publickey") == login_count
    assert await run_through_jump_host("echo a") == (0, b"a\n", b"")
    assert get_jump_sshd().count_in_log("Accepted publickey") == login_count + 1


async def test_each_hop_has_its_own_host_key_and_credential(run_through_jump_host):
    wrong_keys = {"hostKeys": [export_public_key(asyncssh.generate_private_key("ssh-ed25519"))]}
    assert b"host key of box.test" in (await run_through_jump_host("echo a", wrong_keys))[2]
    assert b"host key of localhost" in (await run_through_jump_host("echo a", **wrong_keys))[2]
    stderr = (await run_through_jump_host("echo a", {"credential": "key"}))[2]
    assert f"box.test:{get_jump_sshd().port} refused the login".encode() in stderr


async def test_pipeline_with_glob_runs_on_server(box, tmp_path):
    for name in ("a", "b"):
        (tmp_path / f"{name}.log").write_text(f"{name}\n")
    box.apply_rules(box.build_rule(preset="linux-read", with_={"directories": [str(tmp_path)]}, class_=None))
    assert await box.run_ssh(f"cat {tmp_path}/*.log 2>&1 | sort -r | head -1") == (0, b"b\n", b"")


@pytest.mark.parametrize(("prompts", "expected_status"), [([], 0), ([("Code: ", False)], 126)])
async def test_only_an_empty_keyboard_interactive_challenge_is_answered(box, prompts, expected_status):
    """OpenSSH sends such a challenge only through PAM, which needs root, so this server is asyncssh's."""

    class ChallengingServer(asyncssh.SSHServer):
        def kbdint_auth_supported(self):
            return True

        def get_kbdint_challenge(self, username, lang, submethods):
            return "", "", "", prompts

        def validate_kbdint_response(self, username, responses):
            return True

    async with asyncssh.listen(
        "127.0.0.1",
        0,
        server_factory=ChallengingServer,
        server_host_keys=[box.sshd.host_keys["ssh-ed25519"]],
        process_factory=lambda process: process.exit(0),
    ) as server:
        port = server.get_port()
        box.apply_rules(box.build_rule(commands=["true"], hosts=[f"{HOST}:{port}"]))
        assert (await box.proxy.run_command("ssh", "-p", port, box.login, "true"))[0] == expected_status
        await box.proxy.stop()  # The server waits for the sidecar's pooled connection to close.


async def test_both_hops_accept_certificates(vault, tmp_path):
    target, bastion = get_shared_sshd(), get_jump_sshd()
    vault.mount("ssh-jump", "ssh")
    ca = vault.write("ssh-jump/config/ca", generate_signing_key=True, key_type="ssh-ed25519")
    role = {"key_type": "ca", "allow_user_certificates": True, "allowed_users": USER, "allow_user_key_ids": True}
    vault.write("ssh-jump/roles/deploy", **role, allowed_extensions="permit-port-forwarding")
    for server in (target, bastion):
        server.user_cas.write_text(ca["data"]["public_key"])
    backend = create_vault_backend_with_token(vault.address, Secret(vault.token.encode()))
    async with start_sidecar(tmp_path, {}, backend=backend) as proxy:
        box = SshFixture(proxy, target)
        host_cas = [export_public_key(bastion.host_ca)]
        jump = {"host": f"{HOST}:{bastion.port}", "user": USER, "credential": "key", "hostCAs": host_cas}
        box.login = f"{USER}@localhost"
        box.apply_rules(
            box.build_rule(hosts=[f"localhost:{target.port}"], commands=["echo *"], jump=jump),
            credentials=[{"name": "key", "vault": {"mount": "ssh-jump", "signRole": "deploy"}}],
        )
        assert await box.run_ssh("echo a") == (0, b"a\n", b"")
        [session] = await box.review.list_sessions()
    await wait_until(lambda: all(server.count_in_log(f"ID outgate:{session['id']}") for server in (target, bastion)))


@pytest.mark.parametrize(
    ("ceiling", "expected_lock"),
    [
        ({"deniedHosts": ["other.test"]}, False),
        ({"deniedHosts": ["bastion.test"]}, True),
        ({"allowedHosts": ["*.test"]}, False),
        ({"allowedHosts": ["target.test"]}, True),
        ({"credentialHosts": [{"vaultPaths": ["kv/data/**"], "hosts": ["*.test"]}]}, False),
        ({"credentialHosts": [{"vaultPaths": ["kv/data/**"], "hosts": ["target.test"]}]}, True),
    ],
)
def test_ceiling_applies_to_the_jump_host(ceiling, expected_lock):
    login = {"hostKeys": [HOST_KEY], "credential": "jump"}
    rule = {"name": "a", "hosts": ["target.test"], "users": ["a"], "commands": ["id"], "class": "read", **login}
    spec = {"credentials": [JUMP_KEY], "ssh": [rule | {"jump": {"host": "bastion.test", "user": "a", **login}}]}
    assert apply_ceiling_specs(spec, ceiling).spec.locked == expected_lock
