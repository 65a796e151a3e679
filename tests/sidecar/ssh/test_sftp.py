import asyncio
import os

import asyncssh
import paramiko
import pytest

from outgate import events
from tests.support.prerequisites import require_program
from tests.support.sshd import KEY, USER

DATA = os.urandom(1_500_000)


@pytest.fixture
def tree(box, tmp_path):
    """On the server, `work` is read-write, `logs` read-only, `inbox` write-only and `private` inaccessible."""
    root = (tmp_path / "server").resolve()
    for name in ("work", "logs", "inbox", "private"):
        (root / name).mkdir(parents=True)
        (root / name / "file").write_text(name)
    (tmp_path / "local").write_bytes(DATA)
    paths = {"read": [f"{root}/work/**", f"{root}/logs/**"], "write": [f"{root}/work/**", f"{root}/inbox/**"]}
    box.files = box.build_rule("files", sftp=paths)
    box.apply_rules(box.files)
    return root


@pytest.fixture
async def sftp(box, tree):
    async with await box.connect() as client, client.start_sftp_client() as sftp_client:
        yield sftp_client


def snapshot_tree(root):
    return {str(path): (path.is_file() and path.read_bytes(), path.lstat().st_mode) for path in root.rglob("*")}


async def test_sftp_upload_and_download_succeed_and_each_file_is_recorded(box, tree, tmp_path):
    batch = f"cd {tree}/work\nmkdir d\nput -p local d/a\nrename d/a d/b\nls -l d\nget d/b back\nrm d/b\nrmdir d\n"
    status, stdout, stderr = await box.proxy.run_command(
        "sftp", box.port_option, "-b-", box.login, input=batch.encode(), cwd=tmp_path
    )
    assert (status, stderr) == (0, b"")
    assert b"1500000" in stdout
    assert ((tmp_path / "back").read_bytes(), (tree / "work/d").exists()) == (DATA, False)
    open_intents = [
        (event.parts, event.class_)
        for event in await box.proxy.get_events(events.Intent)
        if "sftp open" in event.target
    ]
    assert open_intents == [((f"write {tree}/work/d/a",), "write"), ((f"read {tree}/work/d/b",), "read")]


@pytest.mark.parametrize("tool", ["scp", "scp -O", "rsync"])
async def test_copy_succeeds_only_on_permitted_paths(box, tree, tmp_path, tool):
    arguments = [*tool.split(), box.port_option]
    if tool == "rsync":
        arguments = [require_program("rsync"), "-a", "-e", f"ssh {box.port_option}"]
        server = "rsync --server {} . " + f"{tree}/work/*"
        box.apply_rules(
            box.build_rule(commands=[server.format("-logDtpre.*"), server.format("--sender -logDtpre.*")], stdin=True)
        )
    elif tool == "scp -O":
        box.apply_rules(box.build_rule(commands=[f"scp -t {tree}/work/*", f"scp -f {tree}/work/*"], stdin=True))

    async def copy(source, target):
        return await box.proxy.run_command(*arguments, source, target, cwd=tmp_path)

    assert await copy("local", f"{box.login}:{tree}/work/copy") == (0, b"", b"")
    assert await copy(f"{box.login}:{tree}/work/copy", "back") == (0, b"", b"")
    assert (tree / "work/copy").read_bytes() == (tmp_path / "back").read_bytes() == DATA
    snapshot = snapshot_tree(tree)
    for copy_arguments in (
        ("local", f"{box.login}:{tree}/work/../logs/copy"),
        (f"{box.login}:{tree}/private/file", "stolen"),
    ):
        status, _, stderr = await copy(*copy_arguments)
        assert status != 0
        assert b"outgate: no-rule" in stderr
    assert (snapshot_tree(tree), (tmp_path / "stolen").exists()) == (snapshot, False)


async def test_scp_copies_a_directory_both_ways(box, tree, tmp_path):
    (tmp_path / "dir/sub").mkdir(parents=True)
    (tmp_path / "dir/sub/é b").write_text("deep")
    for copy_arguments in (("dir", f"{box.login}:{tree}/work/"), (f"{box.login}:{tree}/work/dir", "back")):
        assert await box.proxy.run_command("scp", "-rp", box.port_option, *copy_arguments, cwd=tmp_path) == (
            0,
            b"",
            b"",
        )
    assert (tmp_path / "back/sub/é b").read_text() == "deep"


async def test_paramiko_transfers_files(box, tree, tmp_path):
    client_socket = await box.open_tunnel()

    def transfer():
        with paramiko.Transport(client_socket) as transport:
            transport.start_client()
            transport.auth_none(USER)
            with transport.open_sftp_client() as client:
                client.put(tmp_path / "local", f"{tree}/work/copy")
                client.get(f"{tree}/work/copy", tmp_path / "back")

    await asyncio.to_thread(transfer)
    assert (tmp_path / "back").read_bytes() == DATA


async def test_any_command_does_not_permit_sftp(box):
    box.apply_rules(box.build_rule(anyCommand=True, stdin=True))
    status, _, stderr = await box.proxy.run_command("sftp", box.port_option, "-b-", box.login, input=b"ls\n")
    assert status != 0
    assert b'Rule "box" has no sftp' in stderr


async def test_nothing_outside_the_paths_is_read_or_changed(box, tree, sftp):
    (tree / "work/out").symlink_to("../private")
    (tree / "work/log").symlink_to(tree / "logs/file")
    (tree / "work/dangling").symlink_to(tree / "private/new")
    (tree / "work/loop").symlink_to("loop")
    (tree / "work/dir").mkdir()
    snapshot = snapshot_tree(tree)
    await sftp.chdir(str(tree / "work"))
    attempts = [
        lambda: sftp.open("../private/file"),
        lambda: sftp.open("../inbox/file"),
        lambda: sftp.open("../inbox/file", "r+"),
        lambda: sftp.open("../logs/file", "a"),
        lambda: sftp.open("../logs/file", asyncssh.FXF_READ | asyncssh.FXF_TRUNC),
        lambda: sftp.open("../inbox/file", asyncssh.FXF_CREAT),
        lambda: sftp.open("out/file"),
        lambda: sftp.open("log", "w"),
        lambda: sftp.open("dangling", "w"),
        lambda: sftp.open("loop"),
        lambda: sftp.open("a/" * 100),
        lambda: sftp.open("file\0"),
        lambda: sftp.stat("../private/file"),
        lambda: sftp.listdir("out"),
        lambda: sftp.listdir(".."),
        lambda: sftp.chmod("log", 0o777),
        lambda: sftp.chmod("file", 0o4755),
        lambda: sftp.remove("out/file"),
        lambda: sftp.mkdir("out/new"),
        lambda: sftp.symlink("../private/file", "link"),
        lambda: sftp.rename("file", "../logs/moved"),
        lambda: sftp.rename("../logs/file", "moved"),
        lambda: sftp.posix_rename("../inbox/file", "now-readable"),
        lambda: sftp.rename("dir", "moved"),
        lambda: sftp.rename("out", "moved"),
    ]
    for attempt in attempts:
        with pytest.raises(asyncssh.SFTPPermissionDenied, match="outgate: "):
            await attempt()
    with pytest.raises(asyncssh.SFTPOpUnsupported):
        await sftp.link("../private/file", "link")
    assert snapshot_tree(tree) == snapshot
    assert len(await box.proxy.get_events(events.Refused)) == len(attempts)


async def test_a_file_opened_for_reading_cannot_be_changed_through_its_handle(tree, sftp):
    snapshot = snapshot_tree(tree)
    async with sftp.open(str(tree / "logs/file")) as file:
        for attempt in (file.chmod(0o777), file.write("x"), file.truncate(0)):
            with pytest.raises(asyncssh.SFTPPermissionDenied, match="outgate: "):
                await attempt
        assert await file.read(offset=0) == "logs"
    assert snapshot_tree(tree) == snapshot


async def test_links_that_stay_inside_the_paths_work(tree, sftp):
    (tree / "work/log").symlink_to("../logs/file")
    async with sftp.open(str(tree / "work/log")) as file:
        assert await file.read() == "logs"
    await sftp.rename(str(tree / "inbox/file"), str(tree / "inbox/done"))
    await sftp.remove(str(tree / "work/log"))
    assert [(tree / name).exists() for name in ("logs/file", "inbox/done", "work/log")] == [True, True, False]


async def test_deny_rule_applies_through_symlink(box, tree):
    (tree / "work/alias").symlink_to("file")
    box.apply_rules(box.files, box.build_rule("no", effect="deny", sftp={"read": [f"{tree}/work/file"]}))
    async with await box.connect() as client, client.start_sftp_client() as sftp:
        with pytest.raises(asyncssh.SFTPPermissionDenied, match="rule-denies"):
            await sftp.open(str(tree / "work/alias"))
        with pytest.raises(asyncssh.SFTPPermissionDenied, match="rule-denies"):
            await sftp.rename(str(tree / "work/file"), str(tree / "work/other"))


@pytest.mark.parametrize(("every_use", "approvals"), [(False, 1), (True, 2)])
async def test_upload_needs_one_approval_and_every_use_credential_a_second(box, tree, tmp_path, every_use, approvals):
    if every_use:
        box.apply_rules(box.files, credentials=[KEY | {"approval": "everyUse"}])
    else:
        box.apply_rules(box.files | {"effect": "approve"})
    copy_task = asyncio.create_task(
        box.proxy.run_command("scp", box.port_option, "local", f"{box.login}:{tree}/inbox/new", cwd=tmp_path)
    )
    for _ in range(approvals):
        card = await box.review.wait_for_card()
        assert not (tree / "inbox/new").exists()
        await box.review.submit_vote(card["id"])
    assert (await copy_task)[0] == 0
    assert card["target"].endswith(f"(sftp open) {tree}/inbox/new")
    assert (tree / "inbox/new").read_bytes() == DATA


async def test_held_rename_is_refused_if_file_becomes_directory(box, tree):
    box.apply_rules(box.files | {"effect": "approve"})
    async with await box.connect() as client, client.start_sftp_client() as sftp:
        rename_task = asyncio.create_task(sftp.rename(str(tree / "work/file"), str(tree / "work/moved")))
        card = await box.review.wait_for_card()
        (tree / "work/file").unlink()
        (tree / "work/file").mkdir()
        await box.review.submit_vote(card["id"])
        with pytest.raises(asyncssh.SFTPPermissionDenied, match="Only a regular file"):
            await rename_task
    assert not (tree / "work/moved").exists()


async def test_policy_change_aborts_open_file(box, tree, sftp):
    file = await sftp.open(str(tree / "work/file"), "a")
    box.apply_rules(box.build_rule("files", sftp={"read": [f"{tree}/work/**"]}))
    with pytest.raises(asyncssh.SFTPError):
        await file.write("more")
    assert (tree / "work/file").read_text() == "work"


@pytest.mark.parametrize("packet", [b"\xff\xff\xff\xff", b"\0\0\0\x06\x03\0\0\0\x01\0"])
async def test_a_malformed_packet_ends_the_session_with_the_reason(box, tree, packet):
    async with await box.connect() as client:
        result = await client.run(subsystem="sftp", input=b"\0\0\0\x05\x01\0\0\0\x03" + packet, encoding=None)
    assert (result.exit_status, result.stderr[:18]) == (126, b"outgate: malformed")
