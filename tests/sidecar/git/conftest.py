import shutil

import pytest

from tests.support.git_server import ENVIRONMENT, GitServer, create_repository, run_git
from tests.support.pki import Pki
from tests.support.sshd import HOST, KEY, box_fixture  # noqa: F401

TOKEN = {"name": "token", "vault": {"mount": "kv", "path": "a", "key": "b"}, "inject": {"basic": {"username": "git"}}}
AGENT_PERMISSIONS = {"fetch": True, "push": ["refs/heads/agent/**"]}


class GitFixture:
    """acme/widget and acme/secret over SSH and HTTPS. `url` uses `transport`, and `work_tree` is an existing clone."""

    def __init__(self, box, server, pki, transport, directory):
        self.box, self.server, self.pki, self.transport, self.directory = box, server, pki, transport, directory
        self.proxy, self.review = box.proxy, box.review
        self.bare_repository, self.work_tree = server.root / "acme/widget.git", server.root / "acme/widget.git.work"
        self.https_url = f"https://{HOST}:{server.port}{server.root}"
        self.base_url = f"ssh://{box.login}:{box.sshd.port}{server.root}" if transport == "ssh" else self.https_url
        self.url = f"{self.base_url}/acme/widget.git"

    def build_rules(self, name, git_fields, **fields):
        fields["git"] = {"repos": [f"{self.server.root}/acme/widget"], **git_fields}
        http = {"name": f"{name}-http", "hosts": [f"{HOST}:{self.server.port}"], **fields}
        if fields.get("effect") != "deny":
            http |= {"class": "write", "credential": "token", "upstreamCA": {"pem": self.pki.pem}}
        return self.box.build_rule(name, **fields), http

    def apply_rules(self, *rules, effect="allow", **git_fields):
        ssh, http = zip(*rules, self.build_rules("git", AGENT_PERMISSIONS | git_fields, effect=effect), strict=True)
        self.box.apply_rules(*ssh, http=list(http), credentials=[KEY, TOKEN])

    async def run_git(self, *arguments, cwd=None, **env):
        status, stdout, stderr = await self.proxy.run_command(
            "git", *arguments, cwd=cwd or self.work_tree, env=ENVIRONMENT | env
        )
        return status, (stdout + stderr).decode()

    def commit_file(self, data=b"new", name="file"):
        (self.work_tree / name).write_bytes(data)
        run_git(self.work_tree, "add", ".")
        run_git(self.work_tree, "commit", "-m", "change")
        return run_git(self.work_tree, "rev-parse", "HEAD").strip()

    def get_refs(self):
        return dict(line.split()[::-1] for line in run_git(self.bare_repository, "show-ref").splitlines())

    def read_files(self):
        return {path: path.read_bytes() for path in self.bare_repository.rglob("*") if path.is_file()}


@pytest.fixture(scope="session")
def originals(tmp_path_factory):
    directory = tmp_path_factory.mktemp("git")
    for name in ("widget", "secret"):
        create_repository(directory / f"repos/acme/{name}.git")
    return directory / "repos", Pki(directory / "pki")


@pytest.fixture(params=["ssh", "https"])
async def forge(request, box, originals, tmp_path):
    repos, pki = originals
    root = shutil.copytree(repos, tmp_path / "repos")
    async with GitServer(root, pki.create_server_context(HOST)) as server:
        fixture = GitFixture(box, server, pki, request.param, tmp_path)
        fixture.apply_rules()
        yield fixture
