import asyncio
import gzip
import os

import pytest

from outgate import events
from outgate.git import pktline
from outgate_sidecar.masking.registry import StreamMasker
from outgate_sidecar.ssh import relay
from tests.support.git_server import run_git
from tests.support.prerequisites import require_program

only_ssh = pytest.mark.parametrize("forge", ["ssh"], indirect=True)
only_https = pytest.mark.parametrize("forge", ["https"], indirect=True)


@pytest.mark.parametrize("version", [0, 2])
async def test_a_read_only_rule_clones_and_deepens_in_each_protocol_version(forge, version):
    forge.apply_rules(push=[])
    protocol_options = ("-c", f"protocol.version={version}")
    status, trace = await forge.run_git(
        *protocol_options, "clone", "--depth=1", forge.url, forge.directory / "c", GIT_TRACE_PACKET="1"
    )
    assert (status, "< version 2" in trace) == (0, version == 2)
    assert run_git(forge.directory / "c", "rev-list", "--count", "HEAD") == "1\n"
    assert (await forge.run_git(*protocol_options, "fetch", "--unshallow", cwd=forge.directory / "c"))[0] == 0
    assert run_git(forge.directory / "c", "rev-list", "--count", "HEAD") == "3\n"
    assert {event.class_ for event in await forge.proxy.get_events(events.Intent)} == {"read"}
    status, output = await forge.run_git("push", forge.url, "HEAD:refs/heads/agent/x")
    assert status != 0
    assert "does not permit starting a push" in output


@only_ssh
@pytest.mark.parametrize("version", [0, 2])
async def test_clone_does_not_stall_on_flush_packet_matching_secret_prefix(forge, version, monkeypatch):
    monkeypatch.setattr(relay, "WITHHOLD_TIMEOUT_SECONDS", 3600)
    async with asyncio.timeout(30):
        assert (await forge.run_git("-c", f"protocol.version={version}", "clone", forge.url, forge.directory / "c"))[
            0
        ] == 0
    assert StreamMasker(forge.proxy.sidecar.masks).feed(pktline.FLUSH) != pktline.FLUSH


async def test_a_push_to_an_agent_branch_works_from_a_shallow_clone_too(forge):
    await forge.run_git("clone", "--depth=1", forge.url, forge.directory / "c")
    forge.work_tree = forge.directory / "c"
    commit = forge.commit_file(os.urandom(3_000_000))
    assert (await forge.run_git("push", "origin", "HEAD:refs/heads/agent/x/y"))[0] == 0
    assert forge.get_refs()["refs/heads/agent/x/y"] == commit
    [write] = [event for event in await forge.proxy.get_events(events.Intent) if event.class_ == "write"]
    assert write.parts[0].startswith(f"creating refs/heads/agent/x/y ({'0' * 40} -> {commit})")
    status, output = await forge.run_git("push", "origin", "HEAD:refs/heads/agent/x/y")
    assert (status, output) == (0, "Everything up-to-date\n")


async def test_unpermitted_ref_updates_and_options_leave_repository_unchanged(forge):
    forge.commit_file(os.urandom(2_000_000))
    original_files = forge.read_files()
    for arguments, expected_part in (
        (["HEAD:main"], "updating refs/heads/main"),
        (["HEAD:refs/heads/agent/x", "HEAD:main"], "updating refs/heads/main"),
        ([":agent/old"], "deleting refs/heads/agent/old"),
        (["HEAD:refs/tags/v2"], "creating refs/tags/v2"),
        (["-o", "merge_request.create", "HEAD:refs/heads/agent/x"], "the push option 'merge_request.create'"),
    ):
        status, output = await forge.run_git("push", forge.url, *arguments)
        assert status == 1, output
        assert output.count(f"does not permit {expected_part}") == 1, output
        assert "[remote rejected]" in output
        assert "(outgate: no-rule)" in output
    assert forge.read_files() == original_files


async def test_deletions_tags_and_options_succeed_when_enabled(forge):
    forge.apply_rules(delete=True, tags=True, pushOptions=["ci.*"])
    commit = forge.commit_file()
    assert (await forge.run_git("push", "-o", "ci.skip", forge.url, ":agent/old", "HEAD:refs/tags/v2"))[0] == 0
    assert (forge.get_refs().get("refs/heads/agent/old"), forge.get_refs()["refs/tags/v2"]) == (None, commit)


async def test_denied_repository_is_refused_under_every_path_variant(forge):
    forge.apply_rules(
        forge.build_rules("no", {"repos": ["acme/secret"]}, effect="deny"), repos=[f"{forge.server.root}/acme/**"]
    )
    for variant in ("secret.git", "secret", "secret.git/", "widget.git/../secret.git", "/secret.git", "SECRET.git"):
        status, output = await forge.run_git("ls-remote", f"{forge.base_url}/acme/{variant}")
        assert status != 0
        assert "outgate: rule-denies" in output or "outgate: ambiguous" in output
    assert "refs/heads/main" in (await forge.run_git("ls-remote", f"{forge.base_url}/acme/widget"))[1]


async def test_a_push_of_5_mib_takes_exactly_one_approval_and_its_card_lists_the_refs(forge):
    forge.apply_rules(effect="approve")
    old, new = forge.get_refs()["refs/heads/agent/old"], forge.commit_file(os.urandom(5 * 2**20))
    push_task = asyncio.create_task(forge.run_git("push", forge.url, "HEAD:agent/old", "HEAD:refs/heads/agent/new"))
    card = await forge.review.wait_for_card()
    card_text = " ".join(text for _, text in card["details"])
    assert f"updating refs/heads/agent/old ({old} -> {new})" in card_text
    assert f"creating refs/heads/agent/new ({'0' * 40} -> {new})" in card_text
    assert forge.get_refs()["refs/heads/agent/old"] == old
    await forge.review.submit_vote(card["id"])
    assert (await push_task)[0] == 0
    assert forge.get_refs()["refs/heads/agent/old"] == forge.get_refs()["refs/heads/agent/new"] == new
    assert len(await forge.proxy.get_events(events.Held)) == 1


async def test_denied_push_prints_approver_comment(forge):
    forge.apply_rules(effect="approve")
    original_files = forge.read_files()
    push_task = asyncio.create_task(forge.run_git("push", forge.url, "HEAD:refs/heads/agent/new"))
    await forge.review.submit_vote((await forge.review.wait_for_card())["id"], "deny", "wrong branch")
    status, output = await push_task
    assert (status, "wrong branch" in output, forge.read_files()) == (1, True, original_files)


async def test_a_clone_takes_exactly_one_approval_and_prints_a_denial(forge):
    forge.apply_rules(effect="approve")
    clone_task = asyncio.create_task(forge.run_git("clone", forge.url, forge.directory / "c"))
    await forge.review.submit_vote((await forge.review.wait_for_card())["id"])
    assert (await clone_task)[0] == 0
    assert len(await forge.proxy.get_events(events.Held)) == 1
    clone_task = asyncio.create_task(forge.run_git("clone", forge.url, forge.directory / "d"))
    await forge.review.submit_vote((await forge.review.wait_for_card())["id"], "deny")
    assert "outgate: approval-denied" in (await clone_task)[1]


async def test_server_hook_output_reaches_client(forge):
    hook = forge.bare_repository / "hooks/pre-receive"
    hook.parent.mkdir()
    hook.write_text("#!/bin/sh\necho not on a Friday; exit 1\n")
    hook.chmod(0o755)
    status, output = await forge.run_git("push", forge.url, "HEAD:refs/heads/agent/new")
    assert (status, "remote: not on a Friday" in output) == (1, True)


async def test_lfs_upload_and_download_succeed_without_token_over_ssh(forge, tmp_path):
    require_program("git-lfs")
    data = os.urandom(300_000)
    settings = tmp_path / "gitconfig"
    settings.write_text("")
    environment = {"GIT_CONFIG_GLOBAL": str(settings)}
    await forge.run_git("lfs", "install", **environment)
    run_git(forge.work_tree, "lfs", "install", "--local")
    run_git(forge.work_tree, "lfs", "track", "*.bin")
    run_git(forge.work_tree, "remote", "add", "origin", forge.url)
    forge.commit_file(data, "big.bin")
    if forge.transport == "ssh":
        # From an SSH remote git-lfs derives port 443, which a test cannot listen on.
        forge.proxy.sidecar.dialer._resolve_host = _redirect_port(
            forge.proxy.sidecar.dialer._resolve_host, 443, forge.server.port
        )
        ssh, http = forge.build_rules("git", {"fetch": True, "push": ["refs/heads/agent/**"]})
        forge.apply_rules((ssh | {"name": "lfs"}, http | {"name": "lfs-http", "hosts": ["box.test"]}))
    status, output = await forge.run_git("push", "origin", "HEAD:refs/heads/agent/x", **environment)
    assert (status, list(forge.server.objects.values())) == (0, [data]), output
    status, output = await forge.run_git("clone", "-b", "agent/x", forge.url, tmp_path / "c", **environment)
    assert (status, (tmp_path / "c/big.bin").read_bytes()) == (0, data), output
    asked = [event for event in await forge.proxy.get_events(events.Intent) if "git-lfs-authenticate" in event.target]
    assert bool(asked) == (forge.transport == "ssh")


def _redirect_port(resolve, port, new_port):
    return lambda host, requested_port: resolve(host, new_port if requested_port == port else requested_port)


@only_https
async def test_a_refused_lfs_upload_prints_the_reason(forge):
    require_program("git-lfs")
    forge.apply_rules(push=[])
    run_git(forge.work_tree, "lfs", "install", "--local")
    run_git(forge.work_tree, "lfs", "track", "*.bin")
    run_git(forge.work_tree, "remote", "add", "origin", forge.url)
    forge.commit_file(b"large", "big.bin")
    status, output = await forge.run_git("lfs", "push", "origin", "main")
    assert (status != 0, "outgate: no-rule" in output, forge.server.objects) == (True, True, {})


@only_ssh
async def test_an_archive_is_a_fetch(forge):
    assert (await forge.run_git("archive", "--remote", forge.url, "-o", forge.directory / "a.tar", "main"))[0] == 0
    forge.apply_rules(fetch=False)
    assert "does not permit fetching" in (await forge.run_git("archive", "--remote", forge.url, "main"))[1]


@only_ssh
async def test_a_missing_repository_gives_the_servers_own_error(forge):
    forge.apply_rules(repos=[f"{forge.server.root}/acme/*"])
    status, output = await forge.run_git("push", f"{forge.base_url}/acme/none.git", "HEAD:refs/heads/agent/x")
    assert (status, "does not appear to be a git repository" in output) == (128, True)


async def send_push(forge, body, **headers):
    if forge.transport == "ssh":
        return (await forge.box.run_ssh(f"git-receive-pack '{forge.bare_repository}'", input=body))[2]
    headers["content-type"] = "application/x-git-receive-pack-request"
    return (await forge.proxy.client.post(f"{forge.url}/git-receive-pack", content=body, headers=headers)).content


async def test_a_malformed_or_oversized_push_is_refused_with_the_reason(forge):
    main = forge.get_refs()["refs/heads/main"]
    original_files = forge.read_files()
    valid_update = f"{'0' * 40} {main} refs/heads/agent/x".encode()
    for body, reason in (
        (b"zzzz", b"malformed"),
        (b"ffff" + b"a" * 65531, b"too-large"),
        (pktline.encode_line(valid_update), b"malformed"),
        (pktline.encode_line(valid_update + b"/../../main") + b"0000", b"malformed"),
        (pktline.encode_line(b"push-cert\0 report-status") + b"0000", b"uninspectable"),
        (pktline.encode_line(valid_update) * 2001 + b"0000", b"too-large"),
    ):
        assert b"outgate: " + reason in await send_push(forge, body)
    assert forge.read_files() == original_files
    assert forge.server.headers == []
    assert {event.class_ for event in await forge.proxy.get_events(events.Intent)} <= {"read"}


@only_https
async def test_gzipped_push_is_evaluated_after_decompression(forge):
    forge.apply_rules(delete=True)
    refs = forge.get_refs()
    for ref, survives in (("refs/heads/main", True), ("refs/heads/agent/old", False)):
        body = pktline.encode_line(f"{refs[ref]} {'0' * 40} {ref}\0 report-status".encode()) + b"0000"
        response = await send_push(forge, gzip.compress(body), **{"content-encoding": "gzip"})
        assert (b"outgate: no-rule" in response, ref in forge.get_refs()) == (survives, survives)
