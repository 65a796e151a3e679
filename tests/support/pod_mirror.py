"""One small package for each package manager, and a server that offers them all."""

import asyncio
import base64
import hashlib
import io
import json
import os
import subprocess
import tarfile
import zipfile
from pathlib import Path

from aiohttp import web

from tests.support.prerequisites import require_program

GREETING = "hello from outside"
GIT_ENVIRONMENT = {"PATH": os.defpath, "GIT_CONFIG_NOSYSTEM": "1"}


def _build_zip(files: dict[str, str]) -> bytes:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return buffer.getvalue()


def _build_tar(files: dict[str, str]) -> bytes:
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        for name, text in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return buffer.getvalue()


def _build_python_files(url: str) -> dict[str, bytes | str]:
    wheel, info = "greeting-1.0-py3-none-any.whl", "greeting-1.0.dist-info"
    files = {
        "greeting.py": f"# {GREETING}",
        f"{info}/METADATA": "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }
    return {"/simple/greeting/": f'<!DOCTYPE html><a href="{url}/{wheel}">{wheel}</a>', f"/{wheel}": _build_zip(files)}


def _build_npm_files(url: str) -> dict[str, bytes | str]:
    manifest = {"name": "@acme/greeting", "version": "1.0.0"}
    tarball = _build_tar({"package/package.json": json.dumps(manifest), "package/index.js": f"// {GREETING}"})
    integrity = f"sha512-{base64.b64encode(hashlib.sha512(tarball).digest()).decode()}"
    version = manifest | {"dist": {"tarball": f"{url}/greeting.tgz", "integrity": integrity}}
    listing = {"name": manifest["name"], "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}
    return {"/npm/@acme%2fgreeting": json.dumps(listing), "/greeting.tgz": tarball}


def _build_go_files() -> dict[str, bytes | str]:
    module, url_prefix = "module acme.test/greeting\n", "/go/acme.test/greeting/@v/v1.0.0"
    archive_prefix = "acme.test/greeting@v1.0.0"
    source = _build_zip({f"{archive_prefix}/go.mod": module, f"{archive_prefix}/a.go": f"// {GREETING}"})
    return {f"{url_prefix}.info": '{"Version": "v1.0.0"}', f"{url_prefix}.mod": module, f"{url_prefix}.zip": source}


def _build_apt_files() -> dict[str, bytes | str]:
    """apt checks a package's size and hash when it downloads one, and reads no more of it."""
    digest = hashlib.sha256(GREETING.encode()).hexdigest()
    fields = {"Package": "greeting", "Version": "1.0", "Architecture": "all", "Filename": "greeting.deb"}
    fields |= {"Size": len(GREETING), "SHA256": digest}
    return {"/apt/Packages": "".join(f"{k}: {v}\n" for k, v in fields.items()), "/apt/greeting.deb": GREETING}


class PackageMirror:
    """Serves one host. Its git repositories are /git/acme/widget.git and cargo's index, /git/crates.git."""

    def __init__(self, url: str, directory: Path) -> None:
        self.directory = directory
        manifest = '[package]\nname = "greeting"\nversion = "1.0.0"\n'
        crate = _build_tar({"greeting-1.0.0/Cargo.toml": manifest, "greeting-1.0.0/src/lib.rs": f"// {GREETING}"})
        entry = {"name": "greeting", "vers": "1.0.0", "deps": [], "features": {}}
        index = {
            "config.json": json.dumps({"dl": f"{url}/crates"}),
            "gr/ee/greeting": json.dumps(entry | {"cksum": hashlib.sha256(crate).hexdigest()}),
        }
        self._create_repository("crates.git", index)
        self._create_repository("acme/widget.git", {"README": GREETING})
        self.files = {"/hello": GREETING, "/bucket/hello": GREETING, "/crates/greeting/1.0.0/download": crate}
        self.files |= _build_python_files(url) | _build_npm_files(url) | _build_go_files() | _build_apt_files()

    def _create_repository(self, name: str, files: dict[str, str]) -> None:
        git = [require_program("git"), f"--git-dir={self.directory / name}"]
        (self.directory / name).mkdir(parents=True)
        subprocess.run([*git, "init", "--quiet", "--bare", "--initial-branch=main"], check=True, env=GIT_ENVIRONMENT)
        commit = "commit refs/heads/main\ncommitter test <test@acme.test> 0 +0000\ndata 0\n"
        commit += "".join(f"M 644 inline {path}\ndata {len(text)}\n{text}\n" for path, text in files.items())
        subprocess.run([*git, "fast-import", "--quiet"], input=commit.encode(), check=True, env=GIT_ENVIRONMENT)

    async def handle(self, request: web.BaseRequest) -> web.Response:
        if request.path.startswith("/git/"):
            return await self._handle_git(request)
        content = self.files.get(request.raw_path.partition("?")[0])
        if content is None:
            return web.Response(status=404)
        return web.Response(body=content, content_type="text/html" if request.path.endswith("/") else "text/plain")

    async def _handle_git(self, request: web.BaseRequest) -> web.Response:
        variables = GIT_ENVIRONMENT | {
            "GIT_PROJECT_ROOT": str(self.directory),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "anyone",
            "REQUEST_METHOD": request.method,
            "PATH_INFO": request.path.removeprefix("/git"),
            "QUERY_STRING": request.query_string,
            "CONTENT_TYPE": request.content_type,
            "GIT_PROTOCOL": request.headers.get("Git-Protocol", ""),
        }
        pipe = asyncio.subprocess.PIPE
        body = await request.content.read()
        backend = await asyncio.create_subprocess_exec("git", "http-backend", env=variables, stdin=pipe, stdout=pipe)
        head, _, body = (await backend.communicate(body))[0].partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        return web.Response(status=int(headers.pop("Status", "200")[:3]), headers=headers, body=body)
