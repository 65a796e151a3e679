"""Command patterns. An allow rule matches exactly; a deny or approve rule also matches wrapped commands.

A pattern is a sequence of required words and *groups*. A group, `[-f|-n *|/var/log/**]`, matches its alternatives any
number of times, in any order. Matching tracks the set of word indexes that each element can end at, so its time is
linear in the length of the command.

A glob in a command reaches the server unexpanded, and may become several words there. Its wildcards are a character
that only a pattern's wildcard matches, so a pattern that matches the glob matches each expansion. It is accepted only
where additional words cannot shift the meaning of later ones.

Reference: SSH and git / Options and globs in commands

An option starts with `-`, or with `+` unless a digit or `%` follows. Inside `[ ]`, options match as getopt reads them:
`-fn5` is `-f -n 5`, and `--lines *` covers `--lines=5`. A path is matched by its spelling, not by where symbolic links
lead. `'*'` in quotes is a literal asterisk.

An option's value can be a list of names. `ps [-o (pid,user,cmd)]` permits any of those, joined by commas, each with an
optional `:WIDTH` or `=`, as in `-o user:20,pid=`.

A glob such as `/var/log/*.log` passes if the pattern matches all that it could expand to: at its last path, at a final
`*` or inside `[ ]`. A glob that starts with a wildcard could expand to an option, so write `./*`.
"""

import posixpath
import re
from collections.abc import Iterator, Sequence

from outgate.policy.globs import DECODED_SLASH, translate_glob, validate_glob
from outgate.protocols.ssh import tokenizer
from outgate.protocols.ssh.commands import ParsedCommand
from outgate.protocols.ssh.tokenizer import LIST_PREFIX, WILDCARD, Operator

# less and vi run +COMMAND. A number or a date format after + is a value.
_OPTION = re.compile(r"-|\+(?![\d%])")
_LIST_ITEM_SUFFIX = re.compile(r"(?::[0-9]{1,4}=?|=)\Z")
# These write to their last operand, so a glob that expands to several words would select a file to overwrite.
_WRITES_LAST_OPERAND = frozenset({"cp", "install", "ln", "mv", "rsync", "scp", "split", "uniq", "xxd"})


class WordPattern:
    """One word of a pattern. A word that contains * among other characters is a path glob."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.glob = None
        if WILDCARD in text and text != WILDCARD:
            if "*" in text:
                raise ValueError("a word has both a quoted and a bare *; use one kind")
            self.glob = re.compile(translate_glob("/" + validate_glob(text.replace(WILDCARD, "*"))))

    def matches(self, word: str) -> bool:
        if WILDCARD not in self.text:
            return self.text == word
        if _OPTION.match(word) and not self.text.startswith(word[0]):
            return False
        if self.glob is None:
            return True
        escapes = ".." in re.split("[/=:]", word) or DECODED_SLASH in word
        return not escapes and self.glob.fullmatch("/" + word) is not None

    def matches_variant(self, word: str) -> bool:
        variants = (word, _normalize_path(word))
        if self.glob is None:
            return self.text == WILDCARD or posixpath.normpath(self.text) in variants or self.text == word
        return any(self.glob.fullmatch("/" + variant) for variant in variants)

    def may_match_expansion(self, glob: str) -> bool:
        """Whether the text before the first wildcard of each leaves a common match possible."""
        prefixes = [_normalize_path(text).partition(WILDCARD)[0].removesuffix("/") for text in (self.text, glob)]
        return prefixes[0].startswith(prefixes[1]) or prefixes[1].startswith(prefixes[0])


class _ListPattern(WordPattern):
    """An option's value that is a comma-separated list of the given names."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._names = frozenset(text.removeprefix(LIST_PREFIX).split(","))

    def matches(self, word: str) -> bool:
        return all(_LIST_ITEM_SUFFIX.sub("", item, count=1) in self._names for item in word.split(","))


def _normalize_path(word: str) -> str:
    return posixpath.normpath(re.sub("^/+", "/", word))


class _Group:
    """Optional, repeatable alternatives. Options may be spelled as getopt reads them: `-fn5`, `--lines=5`."""

    def __init__(self, alternatives: Sequence[Sequence[WordPattern]]) -> None:
        self._by_first_word: dict[str, list[Sequence[WordPattern]]] = {}
        self._wildcard_alternatives = []
        for alternative in alternatives:
            if WILDCARD in alternative[0].text:
                self._wildcard_alternatives.append(alternative)
            else:
                self._by_first_word.setdefault(alternative[0].text, []).append(alternative)

    def find_ends(self, words: Sequence[str], starts: set[int]) -> set[int]:
        """Return each index of `words` that is reachable from one of `starts`."""
        ends, pending = set(starts), list(starts)
        while pending:
            if (start := pending.pop()) < len(words):
                new_ends = set(self._match_once(words, start)) - ends
                ends |= new_ends
                pending += new_ends
        return ends

    def _match_once(self, words: Sequence[str], start: int) -> Iterator[int]:
        word = words[start]
        for alternative in (*self._by_first_word.get(word, ()), *self._wildcard_alternatives):
            candidates = words[start : start + len(alternative)]
            if len(candidates) == len(alternative) and all(
                pattern.matches(candidate) and (len(alternative) == 1 or WILDCARD not in candidate)
                for pattern, candidate in zip(alternative, candidates, strict=True)
            ):
                yield start + len(alternative)
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            if equals and self._accepts_value(name, value, attached=True):
                yield start + 1
        elif word.startswith("-") and word[1:]:
            yield from self._match_short_options(words, start)

    def _match_short_options(self, words: Sequence[str], start: int) -> Iterator[int]:
        letters = words[start][1:]
        for index, letter in enumerate(letters):
            if self._get_value_patterns(option := f"-{letter}"):
                # `head -1c FILE` is not `head -1 -c VALUE`.
                if letters[0].isdigit():
                    return
                if value := letters[index + 1 :]:
                    if self._accepts_value(option, value, attached=True):
                        yield start + 1
                    return
                if start + 1 < len(words) and self._accepts_value(option, words[start + 1], attached=False):
                    yield start + 2
            if not any(len(alternative) == 1 for alternative in self._by_first_word.get(option, ())):
                return
        yield start + 1

    def _get_value_patterns(self, option: str) -> list[WordPattern]:
        return [alternative[1] for alternative in self._by_first_word.get(option, ()) if len(alternative) == 2]

    def _accepts_value(self, option: str, value: str, *, attached: bool) -> bool:
        return WILDCARD not in value and any(
            pattern.matches(value) or (attached and pattern.text == WILDCARD)
            for pattern in self._get_value_patterns(option)
        )


def _parse_elements(text: str) -> list[WordPattern | _Group]:
    error = ValueError(
        f'"{text}" is not one plain command; list each command of a pipeline by itself, write optional words as '
        "[-f|-n *], quote other characters that the shell would act on, or set anyCommand: true"
    )
    tokens = tokenizer.split_tokens(text, is_pattern=True)
    if not tokens or not isinstance(tokens[0], str) or not tokenizer.is_program(tokens[0]):
        raise error
    elements: list[WordPattern | _Group] = []
    alternatives: list[list[WordPattern]] = []
    for token in tokens:
        if isinstance(token, str) and token.startswith(LIST_PREFIX):
            if not (alternatives and alternatives[-1]):
                raise ValueError(f'"{text}" has a list that is not the value of an option in [ ], as in [-o (pid,cmd)]')
            alternatives[-1].append(_ListPattern(token))
        elif isinstance(token, str):
            (alternatives[-1] if alternatives else elements).append(WordPattern(token))
        elif token is (Operator.PIPE if alternatives else Operator.OPEN_GROUP):
            alternatives.append([])
        elif token is Operator.CLOSE_GROUP and alternatives and all(alternatives):
            elements.append(_Group(alternatives))
            alternatives = []
        else:
            raise error
    if alternatives:
        raise error
    return elements


class CommandPattern:
    """`words` are the required words. `open_ended` says that the pattern ends in a `*`, which matches any operands."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._elements = elements = _parse_elements(text)
        self.has_groups = any(isinstance(element, _Group) for element in elements)
        self.open_ended = isinstance(elements[-1], WordPattern) and elements[-1].text == WILDCARD
        if self.open_ended:
            elements[-1] = _Group([[WordPattern(WILDCARD)]])
        self.words = [element for element in elements if isinstance(element, WordPattern)]
        # The one required word that a command's glob may take the position of.
        self._glob_target = self.words[-1] if self.words[1:] and self.words[-1].glob else None
        if any(posixpath.basename(word.text) in _WRITES_LAST_OPERAND for word in self.words):
            self._glob_target = None

    def matches(self, command: ParsedCommand) -> bool:
        if (words := command.words) is None:
            return False
        indexes = {0}
        for element in self._elements:
            if isinstance(element, _Group):
                indexes = element.find_ends(words, indexes)
            else:
                indexes = {
                    index + 1
                    for index in indexes
                    if index < len(words)
                    and element.matches(words[index])
                    and (element is self._glob_target or WILDCARD not in words[index])
                }
            if not indexes:
                return False
        return len(words) in indexes

    def may_match(self, command: ParsedCommand) -> bool:
        """Whether `command` may run the pattern's program, even by another path or with additional arguments."""
        return command.invocations is None or any(map(self._matches_invocation, command.invocations))

    def _matches_invocation(self, invocation: tuple[str, ...]) -> bool:
        if not self.words:
            return True
        program, *arguments = self.words
        if not program.matches_variant(invocation[0]) and posixpath.basename(program.text) != posixpath.basename(
            invocation[0]
        ):
            return False
        # One glob can supply any number of the pattern's arguments.
        globs = [word for word in invocation if WILDCARD in word]
        remaining_arguments: Iterator[str] = iter(invocation[1:])
        return all(
            any(map(word.may_match_expansion, globs)) or any(map(word.matches_variant, remaining_arguments))
            for word in arguments
        )


def suggest_pattern(words: Sequence[str]) -> str:
    """Return the narrowest pattern that matches the stage `words`."""
    texts = (tokenizer.join_words([word]) for word in words)
    return " ".join(f"[{text}]" if WILDCARD in word else text for word, text in zip(words, texts, strict=True))
