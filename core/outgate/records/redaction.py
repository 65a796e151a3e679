"""Redaction of the agent's own secrets from text before it is recorded. Vault credentials are masked elsewhere.

A value is redacted if its name indicates a secret, or if it has a token's format. Text without a secret is returned
unchanged. Each function runs in linear time, because every quantifier is possessive or bounded.

Reference: Records / Secrets in records

The agent's own secrets become `[redacted]` before a record is sealed:

- A query value or header whose name suggests a secret (`token`, `key`, `sig`, `password`, `cookie`), or that has a run
  of 20 or more mixed letters and digits.
- In a command, the value of such an option, variable or field; the password options of `mysql`, `sshpass`, `redis-cli`,
  `curl` and `login` subcommands; a URL's password; a private key.
- Anywhere, JWTs and tokens of a well-known format.

A secret with neither such a name nor such a format, as in `echo hunter2`, is sealed like the rest.
"""

import re
from urllib.parse import unquote_plus

from outgate.token_formats import ANY_TOKEN_PREFIX, TOKEN_FORMATS, find_tokens

REDACTED = "[redacted]"

_SECRET_NAME = re.compile(
    r"secret|token(?!s|iz)|passw|passphrase|passcode|credential|signature|cookie|authorization|assertion|verifier"
    r"|(?:api|access|private|subscription|license|auth)key|sess(?:ion)?id"
    r"|(?<![a-z])(?:key|sig|pass|pwd|pw|auth|code|jwt|otp|pin|sid|session|hmac|ticket|bearer|dsn)(?![a-z])"
)
_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])")

# A prefilter: text without a run this long cannot match `_TOKEN`.
_LONG_RUN = re.compile(r"(?<![\w-])[\w-]{16}", re.ASCII)
# False positives are cheap in a record, so this also matches truncated tokens and formats too generic to mask.
_PREFIXES = "|".join(re.escape(prefix) for entry in TOKEN_FORMATS if not entry.separator for prefix in entry.prefixes)
_TOKEN = re.compile(
    rf"(?<![\w-])(?:(?:{_PREFIXES})"
    r"""(?=[\w-]{0,64}[0-9A-Z])[\w-]{16,}+
      | eyJ[\w-]{8,}+\.[\w-]++\.[\w-]*+
      | (?:bot)?\d{6,12}:[\w-]{35}(?![\w-])
      | T[A-Z0-9]{8,12}/B[A-Z0-9]{8,12}/\w{24}
    )""",
    re.ASCII | re.VERBOSE,
)
_PRIVATE_KEY = re.compile(r"(?<=PRIVATE KEY-----)(?:[\w+/=\s]|\\n){16,}+", re.ASCII)
_URL_PASSWORD = re.compile(r"(://[^\s/:@]{0,256}+:)[^\s/@$`;|]{1,1024}+(?=@)")
_URL_QUERY = re.compile(r"([?&])([\w.%-]{1,128}+)=([^\s&#'\"`$;|<>()]++)")
_RANDOM_RUN = re.compile(r"[A-Za-z0-9]{20,}+")
# IBANs resemble random tokens, but incident responders search for them.
_ACCOUNT = re.compile(r"[A-Z]{2}\d\d[A-Z]{0,4}+\d{10,}+[A-Z]?+\d*+")

# One shell word, or its prefix. It ends before any shell operator, so that redaction cannot hide a command. In `echo
# 'key=' ; reboot ; echo ''` the quote after the name closes a word, so whitespace cannot start a value.
_VALUE = re.compile(r"""(?:(?!['"][\s;|&])(?:'[^'\n]{0,4096}+'|"[^"$`\n]{0,4096}+")|[^\s'"$`;|&<>()]++)""")
_NAMED_VALUE = re.compile(r"""(?<![\w.-])([\w.-]{1,128}+)(?=(=|["']?: ?(?:(?i:bearer|basic|token) )?|[ \t]++(?!-)))""")
_SHORT_OPTIONS = re.compile(
    rf"""(\b(?:
        (?:mysql\w{{0,8}}|mariadb)\b[^\n;|&]{{0,256}}?\s-p
      | (?:sshpass|login)\b[^\n;|&]{{0,256}}?\s-p\ ?
      | redis-cli\b[^\n;|&]{{0,256}}?\s-a\ ?
      | curl\b[^\n;|&]{{0,256}}?\s(?:-u|--user)[\ =]?['"]?[^\s:]{{0,256}}+:
    )){_VALUE.pattern}""",
    re.VERBOSE,
)


def redact_target(target: str) -> str:
    """Redact a URL, a path with its query, or a summary such as `GET https://host/path`."""
    path, separator, query = _redact_tokens(target).partition("?")
    return path + separator + "&".join(map(_redact_parameter, query.split("&"))) if separator else path


def redact_value(name: str, value: str) -> str:
    """Redact the value of one header, variable or field."""
    return REDACTED if _is_secret_name(name) or _is_random(value) else redact_command(value)


def redact_command(text: str) -> str:
    """Redact a command line, a shell transcript or other free text."""
    text = _SHORT_OPTIONS.sub(rf"\1{REDACTED}", _PRIVATE_KEY.sub(REDACTED, _redact_tokens(text)))
    text = _URL_PASSWORD.sub(rf"\1{REDACTED}", text)
    text = _URL_QUERY.sub(lambda match: match[1] + _redact_parameter(f"{match[2]}={match[3]}"), text)
    chunks, position = [], 0
    for match in _NAMED_VALUE.finditer(text):
        # After a space, only an option takes a value: in `vault token lookup`, no word is secret.
        assigns = match[2].strip() or match[1].startswith("-")
        if (
            match.start() >= position
            and assigns
            and _is_secret_name(match[1])
            and (value := _VALUE.match(text, match.end(2)))
        ):
            chunks += [text[position : value.start()], REDACTED]
            position = value.end()
    return "".join(chunks) + text[position:]


def redact_excerpt(text: str) -> str:
    """Redact an excerpt of a request or response, in which a secret's name may have been truncated."""
    return _RANDOM_RUN.sub(lambda run: REDACTED if _is_mixed_alphanumeric(run[0]) else run[0], redact_command(text))


def _redact_parameter(pair: str) -> str:
    name, equals, value = pair.partition("=")
    decoded = unquote_plus(value if equals else name)
    if (value and _is_secret_name(unquote_plus(name))) or _is_random(decoded) or _contains_secret(decoded):
        return f"{name}={REDACTED}" if equals else REDACTED
    return pair


def _contains_secret(value: str) -> bool:
    """Return whether `value` embeds a secret, as a redirect URL with its own token does."""
    named = (_is_secret_name(match[2]) for match in _URL_QUERY.finditer(value))
    return _redact_tokens(value) != value or bool(_URL_PASSWORD.search(value)) or any(named)


def _is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name.lower()) or _SECRET_NAME.search(_WORD_BREAK.sub("_", name).lower()))


def _is_random(value: str) -> bool:
    return any(map(_is_mixed_alphanumeric, _RANDOM_RUN.findall(value)))


def _is_mixed_alphanumeric(run: str) -> bool:
    return not (run.isalpha() or run.isdigit() or _ACCOUNT.fullmatch(run))


def _redact_tokens(text: str) -> str:
    data, position, chunks = text.encode(errors="surrogatepass"), 0, []
    if ANY_TOKEN_PREFIX.search(data):
        for start, end, _ in sorted(find_tokens(data)):
            if position < end and start < end:
                chunks += [data[position:start], REDACTED.encode()]
                position = end
        text = b"".join([*chunks, data[position:]]).decode(errors="surrogatepass")
    return _TOKEN.sub(REDACTED, text) if _LONG_RUN.search(text) else text
