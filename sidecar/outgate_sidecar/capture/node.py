"""Loads the rules into a pod's network namespace from the node, so that the pod itself needs no capability."""

import os
import re
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from outgate_sidecar.capture.installer import CaptureError

_LOAD_TIMEOUT_SECONDS = 60
# The command runs with the node's privileges, so options that name a file are excluded.
_OPTION = re.compile(r"--(id|probe|probe-sources|inbound)=[0-9a-fA-F.:/,]*")


def load_rules_into_pod(pod_uid: str, container_id: str, options: Sequence[str]) -> None:
    """Run the capture step in the network namespace of `container_id`, with the `options` that match `_OPTION`."""
    namespace = _open_network_namespace(pod_uid, container_id)
    try:
        if os.path.samestat(os.fstat(namespace), Path("/proc/1/ns/net").stat()):
            raise CaptureError("the pod is on the node's own network, which is never captured")
        capture_command = [sys.executable, "-I", "-m", "outgate_cli", "capture", *filter(_OPTION.fullmatch, options)]
        command = ["nsenter", f"--net=/proc/self/fd/{namespace}", *capture_command]
        subprocess.run(
            command, pass_fds=[namespace], capture_output=True, text=True, check=True, timeout=_LOAD_TIMEOUT_SECONDS
        )
    except subprocess.CalledProcessError as error:
        raise CaptureError(error.stderr.strip()) from None
    except subprocess.TimeoutExpired:
        raise CaptureError(f"the rules were not loaded in {_LOAD_TIMEOUT_SECONDS} s") from None
    finally:
        os.close(namespace)


def _open_network_namespace(pod_uid: str, container_id: str) -> int:
    """Return a descriptor for the network namespace of a process whose cgroup path contains both ids.

    The systemd cgroup driver writes each dash as an underscore.
    """
    pod = f"pod{pod_uid}".encode()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(FileNotFoundError, ProcessLookupError):
            # An open /proc/<pid> descriptor refers to the same process even if its PID is reused.
            process_descriptor = os.open(process, os.O_RDONLY)
            try:
                cgroups = Path(f"/proc/self/fd/{process_descriptor}/cgroup").read_bytes().replace(b"_", b"-")
                if pod in cgroups and container_id.encode() in cgroups:
                    return os.open("ns/net", os.O_RDONLY, dir_fd=process_descriptor)
            finally:
                os.close(process_descriptor)
    raise CaptureError(
        "no process on this node belongs to the pod's capture step; capture: node cannot serve a sandboxed "
        "runtime, such as gVisor or Kata"
    )
