"""Git over SSH: the commands that git and git-lfs run on a server."""

from collections.abc import Sequence

from outgate.git.parts import GitOperation, GitPart, create_git_part, create_push_parts, normalize_repo_name
from outgate.git.push import Push

RECEIVE_PACK = "git-receive-pack"
LFS_AUTHENTICATE = "git-lfs-authenticate"

_OPERATIONS = {
    ("git-upload-pack",): GitOperation.FETCH,
    ("git-upload-archive",): GitOperation.FETCH,
    (RECEIVE_PACK,): GitOperation.PREPARE,
    (LFS_AUTHENTICATE, "download"): GitOperation.LIST,
    (LFS_AUTHENTICATE, "upload"): GitOperation.PREPARE,
    ("git-lfs-transfer", "download"): GitOperation.FETCH,
    ("git-lfs-transfer", "upload"): GitOperation.UPLOAD,
}


def _normalize_argv(argv: Sequence[str]) -> Sequence[str]:
    return (f"git-{argv[1]}", *argv[2:]) if len(argv) > 2 and argv[0] == "git" else argv


def get_git_service(argv: Sequence[str] | None) -> str | None:
    """Return the git service if `argv` runs one on a single repository with no option, or else None."""
    argv = _normalize_argv(argv or ())
    return argv[0] if len(argv) > 1 and (argv[0], *argv[2:]) in _OPERATIONS else None


def parse_command_parts(argv: Sequence[str], push: Push | None) -> list[GitPart]:
    """Return the parts of a command for which `get_git_service` is not None.

    A fetch that has an empty `push` is the sidecar's own, which reads a push, and so is a part of starting one.
    """
    name, path, *operation = _normalize_argv(argv)
    repo = normalize_repo_name(path)
    return (
        create_push_parts(repo, push)
        if name == RECEIVE_PACK or push is not None
        else [create_git_part(_OPERATIONS[name, *operation], repo)]
    )
