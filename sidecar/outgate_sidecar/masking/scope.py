"""Which secrets are masked in the response to an action.

A guessable secret, such as the password `postgres`, is also ordinary text. Masking it in every response would corrupt
unrelated data, and the asterisks would reveal it. So it is masked only for the hosts that may be sent it.
"""

import re
from functools import lru_cache

from outgate.policy.policy import Policy

_MAX_GUESSABLE_BYTES = 12
_WORDS_AND_DIGITS = re.compile(rb"(?:[A-Za-z][a-z]*+[-_. ]?){0,2}+[0-9]{0,6}+!?")


def is_guessable(value: bytes) -> bool:
    """Whether `value` is short, and at most two words and a number."""
    return len(value) <= _MAX_GUESSABLE_BYTES and _WORDS_AND_DIGITS.fullmatch(value) is not None


@lru_cache(maxsize=64)
def find_unrelated_credentials(policy: Policy, host: str) -> frozenset[str]:
    """Return the names of the credentials that no rule sends to `host`, on any port or protocol."""
    return frozenset(credential.name for credential in policy.spec.credentials) - {
        rule.credential.name
        for rule in policy.rules_by_name.values()
        if rule.credential and any(pattern.matches_host(host) for pattern in rule.hosts)
    }
