"""One module for each kind of credential, named as in `Credential.kind`. Each defines `KIND`.

A module is imported when a rule first uses it, because several load a large library.
"""

from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from outgate.model.credential_kinds.base import CredentialKind
from outgate.policy.rules import Rule
from outgate_sidecar.credentials.grant import Grant
from outgate_sidecar.credentials.grant_request import GrantRequest


@dataclass(frozen=True)
class GrantFactory[Settings: CredentialKind]:
    create_grant: Callable[[GrantRequest, Settings], Awaitable[Grant]]
    """May raise `CredentialError`."""
    get_scope: Callable[[Rule, Settings], Hashable] = lambda _rule, _settings: None
    """Returns the parts of the rule that the grant depends on. Rules with equal scopes share a grant."""


def load_grant_factory(name: str) -> GrantFactory[Any]:
    factory: GrantFactory[Any] = import_module(f"{__name__}.{name}").KIND
    return factory
