"""Git over HTTP: see gitprotocol-http(5), and the batch, transfer and locking APIs of Git LFS.

Reference: SSH and git / Git LFS

| Request | Needs | Held by `effect: approve` |
|---|---|---|
| A batch, or verifying locks before a push | `fetch` to download, `push` to upload | No |
| Downloading an object, listing locks | `fetch` | Yes |
| Uploading an object | `push` | Yes, each object |
| Taking or releasing a lock | An ordinary HTTP rule | |

Objects belong to a repository, not to a ref. A server that stores them on another host, as GitHub does, needs an HTTP
rule for that host. Over SSH, `git-lfs-transfer` passes under the same fields. `git-lfs-authenticate` would give the
agent a token, so the sidecar answers it with none. git-lfs then uses `https://HOST/REPO.git/info/lfs`, which needs an
HTTP rule with the same `git` block.
"""

import json
import re
import zlib
from urllib.parse import unquote

from outgate.action import BodyNeededError
from outgate.git import pktline
from outgate.git.parts import GitOperation, GitPart, create_git_part, create_push_parts, normalize_repo_name
from outgate.git.push import MAX_HEAD_BYTES, Push, encode_error_line, encode_rejection, format_refusal_line, parse_push
from outgate.protocols.http.action import HttpAction
from outgate.reasons import ActionRefusedError, Reason

_SERVICES = ("git-upload-pack", "git-receive-pack")
_ADVERTISEMENTS = {f"service={name}": name for name in _SERVICES}
_OBJECT = r"(?:info/lfs|gitlab-lfs)/objects/[0-9a-f]{64}(?:/[\w=-]+)?"
# The first alternative to match at the earliest slash wins. Some servers ignore case and a final slash.
_ENDPOINT = re.compile(
    rf"""/(?:
      (?P<refs>info/refs) | (?P<upload>git-upload-(?:pack|archive)) | (?P<receive>git-receive-pack)
    | (?P<batch>info/lfs/objects/batch) | (?P<verify>info/lfs/(?:objects/)?(?:[0-9a-f]{{64}}/)?verify)
    | (?P<object>{_OBJECT}) | (?P<locks>info/lfs/locks) | (?P<own_locks>info/lfs/locks/verify)
    | (?P<dumb>HEAD|objects/(?:info|pack|[0-9a-f]{{2}})/[\w.-]+)
    )/?\Z""",
    re.VERBOSE | re.IGNORECASE,
)
_OPERATIONS = {
    ("GET", "object"): GitOperation.FETCH,
    ("PUT", "object"): GitOperation.UPLOAD,
    ("POST", "verify"): GitOperation.PREPARE,
    ("GET", "locks"): GitOperation.FETCH,
    ("POST", "own_locks"): GitOperation.PREPARE,
    ("GET", "dumb"): GitOperation.DUMB,
}
_MAX_LS_REFS_BYTES = 64 * 1024


def parse_request_parts(action: HttpAction, path: str) -> list[GitPart]:
    """Return the git parts of a request with the path variant `path`.

    Raise `BodyNeededError` or `ActionRefusedError`.
    """
    endpoint = _ENDPOINT.search(path)
    if endpoint is None:
        return []
    query = action.target.partition("?")[2]
    repo_path = path[: endpoint.start()].encode("latin-1", "replace").decode(errors="replace")
    match "GET" if action.method == "HEAD" else action.method, endpoint.lastgroup or "":
        case "GET", "refs":
            operations = {"git-upload-pack": GitOperation.LIST, "git-receive-pack": GitOperation.PREPARE}
            operation = operations.get(_ADVERTISEMENTS.get(query, ""), GitOperation.DUMB)
        case "POST", "upload" | "receive" | "batch" if query:
            raise ActionRefusedError(Reason.AMBIGUOUS, "A git request of this kind takes no query.")
        case "POST", "receive":
            return create_push_parts(normalize_repo_name(repo_path), _parse_push_request(action))
        case "POST", "upload":
            operation = GitOperation.LIST if _is_ref_listing(action) else GitOperation.FETCH
        case "POST", "batch":
            operation = _parse_lfs_batch(action)
        case key if key in _OPERATIONS:
            operation = _OPERATIONS[key]
        case _:
            return []
    if action.is_inspection:
        operation = GitOperation.PREPARE
    # No rule permits a dumb-protocol request, and it may not be git at all, so its name is not validated.
    return [
        create_git_part(
            operation, repo_path.strip("/") if operation is GitOperation.DUMB else normalize_repo_name(repo_path)
        )
    ]


def _decode_body(action: HttpAction) -> tuple[bytes, bool]:
    """Return the decompressed start of the body, and whether that is the entire body."""
    encoding = action.headers.get(b"content-encoding", b"identity")
    if encoding == b"identity":
        return action.body, action.complete
    if encoding not in (b"gzip", b"x-gzip"):
        raise ActionRefusedError(
            Reason.UNINSPECTABLE, "A git request must be sent plain or with Content-Encoding: gzip."
        )
    inflater = zlib.decompressobj(wbits=31)
    try:
        body = inflater.decompress(action.body, MAX_HEAD_BYTES)
    except zlib.error:
        raise ActionRefusedError(Reason.MALFORMED, "The git request's body is not valid gzip.") from None
    if inflater.unused_data:
        raise ActionRefusedError(Reason.MALFORMED, "The git request's body has trailing data after its gzip stream.")
    return body, action.complete and len(body) < MAX_HEAD_BYTES


def _parse_push_request(action: HttpAction) -> Push:
    body, complete = _decode_body(action)
    push = parse_push(body, complete=complete)
    if not push.updates:
        # This is classified as a read, so no data may follow it.
        if body != pktline.FLUSH:
            raise ActionRefusedError(Reason.MALFORMED, "The push has data but updates no ref.")
        if not complete:
            raise BodyNeededError
    return push


def _is_ref_listing(action: HttpAction) -> bool:
    """Whether the request is git's probe, or one ls-refs command of protocol version 2."""
    body, complete = _decode_body(action)
    if len(body) > _MAX_LS_REFS_BYTES:
        return False
    if not complete:
        raise BodyNeededError
    if body == pktline.FLUSH:
        return True
    pktline.parse_line_size(body[:4])
    return body[4:].startswith(b"command=ls-refs") and body.count(b"command=") == 1


def _parse_lfs_batch(action: HttpAction) -> GitOperation:
    body, complete = _decode_body(action)
    if len(body) >= MAX_HEAD_BYTES:
        raise ActionRefusedError(Reason.TOO_LARGE, f"The LFS batch is over {MAX_HEAD_BYTES} bytes.")
    if not complete:
        raise BodyNeededError
    try:
        # Keep the pairs, because servers differ on duplicate keys and on case sensitivity.
        fields = json.loads(body.decode(), object_pairs_hook=tuple)
    except ValueError, RecursionError:
        fields = None
    operations = [value for key, value in fields if key.lower() == "operation"] if isinstance(fields, tuple) else []
    if operations not in (["download"], ["upload"]):
        raise ActionRefusedError(
            Reason.MALFORMED, "An LFS batch must be a JSON object with one operation, download or upload."
        )
    return GitOperation.LIST if operations == ["download"] else GitOperation.PREPARE


def _get_service(action: HttpAction) -> str | None:
    path, _, query = action.target.partition("?")
    if action.method == "GET" and path.endswith("/info/refs"):
        return _ADVERTISEMENTS.get(query)
    last_segment = path.rpartition("/")[2]
    return last_segment if action.method == "POST" and last_segment in _SERVICES else None


def is_git_request(action: HttpAction) -> bool:
    """Whether the client is git or git-lfs, neither of which handles status 428."""
    return _get_service(action) is not None or _is_lfs_request(action)


def _is_lfs_request(action: HttpAction) -> bool:
    return re.search(r"/(?:info/lfs|gitlab-lfs)/", unquote(action.target.partition("?")[0])) is not None


def format_refusal_response(action: HttpAction, refusal: ActionRefusedError) -> tuple[int, bytes, bytes] | None:
    """Return the status, content type and body that make git print the reason, or None for another client."""
    service = _get_service(action)
    if service is None:
        if not _is_lfs_request(action):
            return None
        message = json.dumps({"message": format_refusal_line(refusal)}).encode()
        return refusal.reason.status, b"application/vnd.git-lfs+json", message
    if action.method == "GET":
        return refusal.reason.status, b"text/plain; charset=utf-8", f"{format_refusal_line(refusal)}\n".encode()
    # Git displays the response to a POST only if its status is 200.
    body = encode_error_line(refusal)
    if service == "git-receive-pack":
        try:
            body = encode_rejection(_parse_push_request(action), refusal)
        except ActionRefusedError, BodyNeededError:
            body = pktline.encode_line(f"\3{format_refusal_line(refusal)}\n".encode())
    return 200, f"application/x-{service}-result".encode(), body
