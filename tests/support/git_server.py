"""Real repositories, served by `git http-backend`, with a minimal LFS server."""

import asyncio
import base64
import os
import subprocess
from pathlib import Path

from aiohttp import web

from tests.support.prerequisites import require_program
from tests.support.upstream import UpstreamServer

TOKEN = "git-token-0123456789"
ENVIRONMENT = {
    "GIT_CONFIG_GLOBAL": "/dev/null",
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_TERMINAL_PROMPT": "0",
    "LC_ALL": "C.UTF-8",
    **{f"GIT_{role}_{field}": "agent@example.com" for role in ("AUTHOR", "COMMITTER") for field in ("NAME", "EMAIL")},
}


def run_git(directory: Path, *arguments: str | Path) -> str:
    """Runs git with no sidecar."""
    command = [require_program("git"), "-C", directory, *arguments]
    return subprocess.run(command, env=os.environ | ENVIRONMENT, check=True, capture_output=True, text=True).stdout


def create_repository(path: Path) -> Path:
    """A bare repository with three commits on main, a branch agent/old and a tag v1."""
    work_tree = path.with_name(f"{path.name}.work")
    work_tree.mkdir(parents=True)
    run_git(work_tree, "init", "-b", "main")
    for index in range(3):
        (work_tree / "file").write_text(str(index))
        run_git(work_tree, "add", ".")
        run_git(work_tree, "commit", "-m", str(index))
    run_git(work_tree, "branch", "agent/old")
    run_git(work_tree, "tag", "v1")
    run_git(work_tree, "clone", "--bare", "--template=", ".", path)
    run_git(path, "config", "receive.advertisePushOptions", "true")
    return path


class GitServer(UpstreamServer):
    """Serves the repositories under `root`, at the paths that SSH would use, to clients that send `TOKEN`."""

    def __init__(self, root: Path, context) -> None:
        super().__init__(context)
        self.root = root
        self.objects: dict[str, bytes] = {}
        self.headers: list[dict[str, str]] = []

    async def _handle_request(self, request: web.Request) -> web.StreamResponse:
        self.headers.append(dict(request.headers))
        if request.headers.get("Authorization") != f"Basic {base64.b64encode(f'git:{TOKEN}'.encode()).decode()}":
            return web.Response(status=401)
        return await (self._handle_lfs if "/info/lfs/" in request.path else self._run_http_backend)(request)

    async def _run_http_backend(self, request: web.Request) -> web.Response:
        variables = {
            "GIT_PROJECT_ROOT": str(self.root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "git",
            "REQUEST_METHOD": request.method,
            "PATH_INFO": request.path.removeprefix(str(self.root)),
            "QUERY_STRING": request.query_string,
            "CONTENT_TYPE": request.content_type,
            "GIT_PROTOCOL": request.headers.get("Git-Protocol", ""),
        }
        body = await request.read()
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            require_program("git"), "http-backend", env=os.environ | ENVIRONMENT | variables, stdin=pipe, stdout=pipe
        )
        head, _, body = (await process.communicate(body))[0].partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        return web.Response(status=int(headers.pop("Status", "200")[:3]), headers=headers, body=body)

    async def _handle_lfs(self, request: web.Request) -> web.Response:
        last_segment = request.path.rpartition("/")[2]
        if last_segment == "batch":
            batch = await request.json()
            for lfs_object in batch["objects"]:
                lfs_object["actions"] = {batch["operation"]: {"href": str(request.url.parent / lfs_object["oid"])}}
            return web.json_response({"objects": batch["objects"]}, content_type="application/vnd.git-lfs+json")
        if request.method == "PUT":
            self.objects[last_segment] = await request.read()
        return (
            web.Response(body=self.objects[last_segment]) if last_segment in self.objects else web.Response(status=404)
        )
