"""Runs the tutorial in one shell. Each line of a `text` block must be in the output of the `sh` block before it."""

import os
import re
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

from tests.support.prerequisites import OUTGATE, ROOT, require_program

SEPARATOR = "=== end of block ==="


def test_tutorial_commands_run_as_written_and_print_what_it_shows(tmp_path):
    require_program("curl")
    pattern = r"```sh\n(.*?)```\n(?:\n```text\n(.*?)```)?"
    blocks = re.findall(pattern, (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    script = "".join(f"{commands}echo {SEPARATOR}\n" for commands, _ in blocks)
    environment = os.environ | {"PATH": f"{Path(OUTGATE).parent}:{os.environ['PATH']}", "TMPDIR": str(tmp_path)}
    with (tmp_path / "output").open("w") as output:
        options = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output, "start_new_session": True}
        shell = subprocess.Popen(["bash", "-ec", script], cwd=ROOT, env=environment, **options)
        try:
            status = shell.wait(110)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    transcript = " ".join((tmp_path / "output").read_text().split())
    assert status == 0, transcript
    for (_, expected), actual in zip(blocks, transcript.split(SEPARATOR)[:-1], strict=True):
        assert [line for line in expected.splitlines() if line not in actual] == [], actual
