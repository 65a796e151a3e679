import os
import random

import pytest

from tests.support.tokens import INSTALLATION_TOKEN


@pytest.fixture
def secret_file(box, tmp_path):
    """Return a readable file, with the key across OpenSSH's first read boundary, and its masked content."""
    key, token = box.sshd.secrets["key"].strip().encode(), INSTALLATION_TOKEN.encode()
    before, after = os.urandom(261_100), os.urandom(300_000)
    path = tmp_path.resolve() / "backup"
    path.write_bytes(b"%b%b %b %b" % (before, key, token, after))
    box.apply_rules(box.build_rule("files", sftp={"read": [str(path)]}))
    return path, b"%b%b %b %b" % (before, b"*" * len(key), b"*" * len(token), after)


async def test_reads_at_any_offsets_across_handles_are_masked(box, secret_file):
    path, expected = secret_file
    offsets = [*range(261_090, 262_300, 19), 0, len(expected) - 5, len(expected), len(expected) + 10]
    random.Random(0).shuffle(offsets)
    async with await box.connect() as client, client.start_sftp_client() as sftp:
        files = [await sftp.open(path, "rb") for _ in range(2)]
        for index, offset in enumerate(offsets):
            size = (1, 19, 40)[index % 3]
            assert await files[index % 2].read(size, offset) == expected[offset : offset + size]


@pytest.mark.parametrize("options", [(), ("-B", "32640")])
async def test_pipelined_download_arrives_intact_and_masked(box, secret_file, tmp_path, options):
    path, expected = secret_file
    batch = f"get {path} copy\n".encode()
    status, _, errors = await box.proxy.run_command(
        "sftp", box.port_option, *options, "-b-", box.login, input=batch, cwd=tmp_path
    )
    assert (status, errors) == (0, b"")
    assert (tmp_path / "copy").read_bytes() == expected
