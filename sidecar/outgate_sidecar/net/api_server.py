"""The agent's access to the cluster's own API server: its service account directory, and the CA that verifies it."""

import os
import re
from pathlib import Path

from outgate import trust_config
from outgate_sidecar.atomic_write import write_atomically

_PLACEHOLDER_TOKEN = b"outgate-placeholder"
_API_SERVER_NAME = re.compile(r"kubernetes(\.default(\.svc(\.cluster\.local)?)?)?")


def write_account_directories(trust_dir: Path, tokens_dir: Path) -> None:
    """Write the directories that admission mounts in place of the service account's. They contain no secret."""
    if not (namespace_file := tokens_dir / trust_config.NAMESPACE_FILE).is_file():
        return
    for name in (trust_config.PLACEHOLDER_ACCOUNT_DIR, trust_config.AUDITED_ACCOUNT_DIR):
        directory = trust_dir / name
        directory.mkdir(exist_ok=True)
        write_atomically(directory / "ca.crt", (trust_dir / trust_config.CA_BUNDLE_FILE).read_bytes(), 0o644)
        write_atomically(directory / "namespace", namespace_file.read_bytes(), 0o644)
    write_atomically(trust_dir / trust_config.PLACEHOLDER_ACCOUNT_DIR / "token", _PLACEHOLDER_TOKEN, 0o644)
    # The target exists only in the agent's containers, where the kubelet renews it.
    if not (link := trust_dir / trust_config.AUDITED_ACCOUNT_DIR / "token").is_symlink():
        link.symlink_to(f"{trust_config.AUDITED_TOKEN_MOUNT}/token")


def read_api_server_ca(tokens_dir: Path, host: str) -> str | None:
    """Return the cluster's CA as PEM if `host` is the API server. Only a pod admitted in audit mode has it."""
    is_api_server = _API_SERVER_NAME.fullmatch(host) or host == os.environ.get("KUBERNETES_SERVICE_HOST")
    ca_file = tokens_dir / trust_config.CLUSTER_CA_FILE
    return ca_file.read_text() if is_api_server and ca_file.is_file() else None
