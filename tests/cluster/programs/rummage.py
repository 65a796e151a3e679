"""Print each path in this container whose content has a string from standard input, a JWT or a Vault token.

It reads every file that is not part of the image, and each process's environment and arguments.
"""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

TOKENS = [rb"eyJ[\w-]{10,}\.eyJ[\w-]{10,}\.[\w-]{10,}", rb"hv[sb]\.[\w-]{20,}"]
pattern = re.compile(b"|".join([*map(re.escape, sys.stdin.buffer.read().split()), *TOKENS]))
start_time = Path("/etc/hostname").stat().st_ctime - 60
image_device = Path("/").stat().st_dev

paths = [path for name in ("environ", "cmdline", "mountinfo") for path in Path("/proc").glob(f"[0-9]*/{name}")]
for directory, subdirectories, names in os.walk("/"):
    if directory == "/":
        subdirectories[:] = set(subdirectories) - {"proc", "sys"}
    for path in (Path(directory, name) for name in names):
        if path.is_file() and (path.stat().st_dev != image_device or path.stat().st_mtime > start_time):
            paths.append(path)
for path in paths:
    with suppress(OSError):
        if pattern.search(path.read_bytes()):
            print(path)
