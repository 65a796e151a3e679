from outgate_cli import ssh_shims
from tests.support.prerequisites import reserve_port


async def test_wrappers_handle_special_characters_in_directory_and_override_user_config(box, tmp_path):
    box.apply_rules(box.build_rule(commands=["echo *"]))
    directory = tmp_path / "a b%h'c"
    directory.mkdir()
    (directory / "hosts").write_bytes((box.proxy.directory / "trust/ssh_known_hosts").read_bytes())
    (directory / "config").write_text("ProxyCommand false\nStrictHostKeyChecking ask\n")
    variables = ssh_shims.install_wrappers(directory, box.proxy.port, directory / "hosts")
    command = f'{variables["GIT_SSH_COMMAND"]} -F "$0" -oProxyCommand=false {box.port_option} {box.login} echo hi'
    assert await box.proxy.run_command("sh", "-c", command, directory / "config") == (0, b"hi\n", b"")


async def test_unreachable_sidecar_prints_error_without_traceback(box, tmp_path):
    ssh_shims.install_wrappers(tmp_path / "gone", reserve_port(), tmp_path / "hosts")
    status, _, stderr = await box.proxy.run_command(tmp_path / "gone/ssh", box.login, "true")
    assert (status, stderr[:9], b"Traceback" in stderr) == (255, b"outgate: ", False)


def test_nothing_is_installed_on_a_machine_without_ssh(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert (ssh_shims.install_wrappers(tmp_path, 1, tmp_path / "hosts"), list(tmp_path.iterdir())) == ({}, [])
