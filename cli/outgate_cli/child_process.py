"""The child process of `outgate run`. File descriptors, signals and the exit status pass through unchanged."""

import asyncio
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

_KEYBOARD_SIGNALS = (signal.SIGINT, signal.SIGQUIT)
_FORWARDED_SIGNALS = (*_KEYBOARD_SIGNALS, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class ChildProcess:
    """Installs signal handlers on construction, so a signal that precedes `run` still causes a clean shutdown."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._pending_signal = 0
        for signal_number in _FORWARDED_SIGNALS:
            # Preserve SIG_IGN, as set by nohup, so that the child inherits it.
            if signal.getsignal(signal_number) is not signal.SIG_IGN:
                asyncio.get_running_loop().add_signal_handler(signal_number, self._forward_signal, signal_number)

    async def run(self, arguments: Sequence[str], environment: Mapping[str, str]) -> int:
        """Run `arguments` and return the exit status in shell convention. Raise `OSError` if the spawn fails."""
        if self._pending_signal:
            return 128 + self._pending_signal
        # uvloop's subprocess API resets ignored signals. Outgate's descriptors are close-on-exec.
        self._process = subprocess.Popen(arguments, env=environment, close_fds=False)
        status = await asyncio.to_thread(self._process.wait)
        return status if status >= 0 else 128 - status

    def _forward_signal(self, signal_number: int) -> None:
        if self._process is None:
            self._pending_signal = signal_number
        elif not (signal_number in _KEYBOARD_SIGNALS and _is_in_foreground()):
            self._process.send_signal(signal_number)


def _is_in_foreground() -> bool:
    """Whether this is the foreground process group, in which case the terminal also signals the child."""
    try:
        with Path("/dev/tty").open("rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
