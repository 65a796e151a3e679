"""Parses a command into the words that an allow rule matches, and the invocations that a deny rule looks for."""

import posixpath
import re
from collections.abc import Sequence
from functools import lru_cache

import msgspec

from outgate.protocols.ssh import tokenizer
from outgate.protocols.ssh.tokenizer import WILDCARD
from outgate.reasons import ActionRefusedError, Reason

MAX_COMMAND_BYTES = 32 * 1024
"""Limit: An SSH command. Beyond it, the command is refused with `too-large`."""
MAX_PIPELINE_STAGES = 16
"""Limit: Commands in an SSH pipeline. Beyond it, only `anyCommand` permits the pipeline."""

# Launchers execute their arguments. Shells execute text that no pattern can inspect.
_LAUNCHER = re.compile(
    "builtin|busybox|chroot|command|doas|env|exec|ionice|nice|nohup|nsenter|setsid|stdbuf|sudo|systemd-run"
    "|taskset|time|timeout|unshare"
)
_SHELL = re.compile("(?:a|ba|c|da|fi|k|tc|z)?sh|alias|eval|flock|hash|runuser|script|source|su|trap|watch|xargs")
_MAX_LAUNCHER_WORDS = 64
_FIND_LAUNCH_OPTIONS = frozenset({"-exec", "-execdir", "-ok", "-okdir"})
# These execute or store their input, so piping text into one is more than running it.
_INPUT_CONSUMER = re.compile(
    r"(?:python|perl|ruby|php|lua|node|sqlite)[\d.]*|psql|mysql|mariadb|mongo(?:sh)?|redis-cli|tee|dd|crontab|at|batch"
    r"|ed|ex|vim?|patch|tar|cpio|ssh|nc|socat|mailx?|sendmail|(?:ch)?passwd|[fs]f?disk|parted|gdb"
)


class ParsedCommand(msgspec.Struct, frozen=True):
    """`argv` is set if the command is plain, `words` if it is a single stage, and `stages` if it has several.

    `invocations` has every argv that the command may run, or is None if unknown. `consumes_pipe` marks a stage that
    would execute or store the output of the previous one.
    """

    argv: tuple[str, ...] | None = None
    invocations: tuple[tuple[str, ...], ...] | None = None
    words: tuple[str, ...] | None = None
    stages: tuple[ParsedCommand, ...] = ()
    consumes_pipe: bool = False


@lru_cache(maxsize=32)
def parse_command(text: str | None) -> ParsedCommand:
    """Parse a command, or an interactive shell if `text` is None. Raise `ActionRefusedError` if it is invalid."""
    if text is None:
        return ParsedCommand()
    if len(text.encode(errors="replace")) > MAX_COMMAND_BYTES:
        raise ActionRefusedError(
            Reason.TOO_LARGE, f"The command is over {MAX_COMMAND_BYTES} bytes. Send a long script as a file."
        )
    if re.search(r"[\0\ud800-\udfff]", text) or not text.strip():
        raise ActionRefusedError(Reason.MALFORMED, "The command is empty, holds a NUL or is not UTF-8.")
    if argv := tokenizer.split_command(text):
        return ParsedCommand(argv, _find_invocations([argv]), argv)
    if (pipeline := tokenizer.split_pipeline(text)) and len(pipeline) <= MAX_PIPELINE_STAGES:
        stages = tuple(_parse_stage(words, reads_pipe=index > 0) for index, words in enumerate(pipeline))
        return ParsedCommand(None, _find_invocations(pipeline), stages=stages) if stages[1:] else stages[0]
    from outgate.protocols.ssh.script import parse_script

    script_commands = parse_script(text)
    return ParsedCommand(None, None if script_commands is None else _find_invocations(script_commands))


def _parse_stage(words: tuple[str, ...], *, reads_pipe: bool) -> ParsedCommand:
    """A stage has no `argv`, so a `git` block never permits it: the sidecar could not inspect its streams."""
    invocations = _find_invocations([words])
    consumes_input = invocations is None or any(
        _INPUT_CONSUMER.fullmatch(posixpath.basename(invocation[0])) for invocation in invocations
    )
    return ParsedCommand(None, invocations, words, consumes_pipe=reads_pipe and consumes_input)


def _find_invocations(commands: Sequence[tuple[str, ...]]) -> tuple[tuple[str, ...], ...] | None:
    invocations = []
    for command in commands:
        program = posixpath.basename(command[0])
        is_launcher = _LAUNCHER.fullmatch(program) or (program == "find" and _FIND_LAUNCH_OPTIONS & set(command))
        if is_launcher and (len(command) > _MAX_LAUNCHER_WORDS or _launches_shell(command)):
            return None
        invocations += [command[start:] for start in range(len(command) if is_launcher else 1)]
    # "." is the shell builtin only as a command's first word: find takes it as a path.
    if any(command[0] == "." for command in commands):
        return None
    return (
        None
        if any(_SHELL.fullmatch(posixpath.basename(invocation[0])) for invocation in invocations)
        else tuple(invocations)
    )


def _launches_shell(command: tuple[str, ...]) -> bool:
    """Whether a launcher may start a shell, as `sudo -s`, `env -S`, `command .` and `sudo /bin/*sh` do."""
    if any(WILDCARD in word for word in command):
        return True
    return command[:2] == ("command", ".") or any(
        word in ("-s", "-i", "--shell", "--login") or word.startswith(("-S", "--split")) for word in command[1:3]
    )
