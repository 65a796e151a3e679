"""Escaping of agent-controlled text for terminals, pages and chat messages."""

import re

# `str.isprintable` accepts these, but they render as nothing: fillers, joiners and variation selectors.
_INVISIBLE = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)
_NOT_PRINTABLE_ASCII = re.compile(r"[^ -~]")


def escape_control_characters(text: str, *, keep: str = "") -> str:
    """Replace control, bidirectional and invisible characters with `<U+XXXX>`, except those in `keep`."""

    def show(match: re.Match[str]) -> str:
        character = match[0]
        if character in keep or (character.isprintable() and not _INVISIBLE.match(character)):
            return character
        return f"<U+{ord(character):04X}>"

    return _NOT_PRINTABLE_ASCII.sub(show, text)
