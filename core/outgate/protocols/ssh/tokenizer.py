"""Splits a plain command, a pipeline or a command pattern into words.

This is an allowlist of the syntax that is inert in sh, bash and dash; anything else is a script. A full shell grammar
would accept by default, and each difference from the server's shell would be a bypass.
"""

import re
import shlex
from collections.abc import Sequence
from enum import Enum

# In some multibyte locales a backslash after a non-ASCII byte is part of that character.
_BACKSLASH = r"(?<![^\0-\x7f])\\"
_CONTROL = r"\0-\x08\x0b-\x1f\x7f\ud800-\udfff"
_TOKEN = re.compile(
    rf"""
      (?P<redirection>2>(?:&1|[ ]?/dev/null))(?=[ \t|]|\Z)
    | (?P<bare>[\w@%+=:,./-]++ | (?<=[\w/.-])[~\#^]++)
    | '(?P<single>[^'{_CONTROL}]*+)'
    | "(?P<double>(?:[^"\\$`{_CONTROL}] | {_BACKSLASH}[ -~])*+)"
    | {_BACKSLASH}(?P<escaped>[ -~])
    | (?P<blank>[ \t]++)
    """,
    re.VERBOSE,
)
_ESCAPE_IN_QUOTES = re.compile(r"""\\([\\"$`])""")
# An option of the shell itself, a job, or an assignment.
_NO_PROGRAM = re.compile(r"[-+%]|[^/]*=|\Z")
_RESERVED = re.compile("case|coproc|do|done|elif|else|esac|fi|for|function|if|in|select|then|time|until|while")
_COMMAND_GLOB = re.compile(r"\*(?!\*)|\?|\[[A-Za-z0-9-]++\]")
_PATTERN_GLOB = re.compile(r"\*")
_PATTERN_LIST = re.compile(r"\(([\w%.-]++(?:,[\w%.-]++)*+)\)(?=[ \]|])")

# Represents an unquoted *. In a command it also represents ? and [a-z], which match fewer names. No command has a NUL.
WILDCARD = "\0"
# Starts the word for a pattern's `(a,b)`, and is followed by `a,b`. No other word has a control character.
LIST_PREFIX = "\1"


class Operator(Enum):
    PIPE = "|"
    OPEN_GROUP = "["
    CLOSE_GROUP = "]"
    STDERR_REDIRECTION = "2>"


def split_tokens(text: str, *, is_pattern: bool = False) -> list[str | Operator] | None:
    """Return the unquoted words and the operators of `text`, or None if it has any other syntax."""
    tokens: list[list[str] | Operator] = []
    word: list[str] = []
    position, end = 0, len(text.rstrip("\n"))
    while position < end:
        if token := _TOKEN.match(text, position, end):
            if token["redirection"] and word:
                return None
            if token["blank"] or token["redirection"]:
                tokens += [word, Operator.STDERR_REDIRECTION] if token["redirection"] else [word]
                word = []
            elif token["double"]:
                word.append(_ESCAPE_IN_QUOTES.sub(r"\1", token["double"]))
            else:
                word.append(token[token.lastgroup or 0])
            position = token.end()
        elif glob := (_PATTERN_GLOB if is_pattern else _COMMAND_GLOB).match(text, position, end):
            word.append(WILDCARD)
            position = glob.end()
        elif is_pattern and not word and (names := _PATTERN_LIST.match(text, position, end)):
            word.append(LIST_PREFIX + names[1])
            position = names.end()
        elif text[position] in ("|[]" if is_pattern else "|"):
            tokens += [word, Operator(text[position])]
            word = []
            position += 1
        else:
            return None
    return [token if isinstance(token, Operator) else "".join(token) for token in (*tokens, word) if token]


def is_program(word: str) -> bool:
    """Whether a shell runs `word` as a program when it is a command's first word."""
    return not _RESERVED.fullmatch(word) and not _NO_PROGRAM.match(word)


def split_command(text: str) -> tuple[str, ...] | None:
    """Return the argv that a shell would run, or None if `text` is not plain."""
    tokens = split_tokens(text) or []
    argv = tuple(token for token in tokens if isinstance(token, str) and WILDCARD not in token)
    return argv if argv and len(argv) == len(tokens) and is_program(argv[0]) else None


def split_pipeline(text: str) -> list[tuple[str, ...]] | None:
    """Return the words of each stage, or None for a script. No glob in them can expand to an option or to `..`."""
    stages: list[list[str]] = [[]]
    for token in split_tokens(text) or ():
        if token is Operator.PIPE:
            stages.append([])
        elif isinstance(token, str):
            if WILDCARD in token and (not stages[-1] or _is_unconfined_glob(token)):
                return None
            stages[-1].append(token)
    return [tuple(words) for words in stages] if all(words and is_program(words[0]) for words in stages) else None


def _is_unconfined_glob(word: str) -> bool:
    # A shell expands a leading wildcard to any file name, such as -delete, and .* to "..".
    return word.startswith(("-", "+", WILDCARD)) or any(
        segment.startswith(".") and WILDCARD in segment for segment in word.split("/")
    )


def join_words(words: Sequence[str]) -> str:
    """Return the shell text of `words`, with each wildcard as an unquoted `*`."""
    return " ".join(
        "*".join(fragment and shlex.quote(fragment) for fragment in re.split(f"{WILDCARD}+", word)) or "''"
        for word in words
    )
