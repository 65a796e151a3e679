"""The Vault checks of `outgate doctor`: fetch each credential as an action would, then revoke it."""

from collections.abc import AsyncIterator
from pathlib import Path
from typing import NoReturn

from outgate.checks import Check, create_failed_check, create_ok_check, create_warning_check
from outgate.model.credentials import Credential, get_members
from outgate.model.user_credentials import is_per_user
from outgate.pod import ServiceEndpoint
from outgate.policy.policy import Policy
from outgate.reasons import ActionRefusedError
from outgate_sidecar.credentials.backend import CredentialError, VaultSealedError
from outgate_sidecar.credentials.grant_cache import GrantCache
from outgate_sidecar.credentials.vault.api import VaultApi
from outgate_sidecar.credentials.vault.auth import KubernetesVaultAuth
from outgate_sidecar.credentials.vault.backend import VaultBackend
from outgate_sidecar.masking.registry import SecretRegistry

_VAULT_POLICY_COMMAND = "`outgate vault-policy -f POLICY | sh`"


class _ExchangeSkippedError(Exception):
    pass


async def _skip_exchange(*_: object) -> NoReturn:
    """Replace the call to a token endpoint, so that a diagnostic never transmits a secret."""
    raise _ExchangeSkippedError


async def check_vault(link: ServiceEndpoint | None, policy: Policy) -> AsyncIterator[Check]:
    spec = policy.spec
    vault_credentials = [credential for credential in spec.credentials if credential.uses_vault]
    if not vault_credentials:
        yield create_ok_check("Vault", "The policy has no credential.")
        return
    if link is None:
        yield create_failed_check(
            "Vault", "The pod has no Vault address.", "Set the chart's vault.address, and replace the pod."
        )
        return
    api = VaultApi(link.url, link.ca)
    auth = KubernetesVaultAuth(api, Path(link.token_file))
    grant_cache = GrantCache(VaultBackend(api, auth), SecretRegistry(), _skip_exchange)
    grant_cache.configure(spec, "doctor")
    name, fix = "Vault", "Check the chart's vault.address and vault.ca; a pod keeps those that it was admitted with."
    try:
        await api.check_seal()
        yield create_ok_check(name, f"{link.url} is unsealed.")
        name, fix = "Vault login", f"Run {_VAULT_POLICY_COMMAND}, and check that the auth method trusts this cluster."
        await auth.get_token()
        yield create_ok_check(name, f'Logged in as the role "{spec.vault and spec.vault.role}".')
        for credential in vault_credentials:
            yield await _check_credential(grant_cache, policy, credential)
    except CredentialError as error:
        yield create_failed_check(
            name, str(error), "Unseal it. Agents recover unaided." if isinstance(error, VaultSealedError) else fix
        )
    finally:
        await grant_cache.close()


async def _check_credential(grant_cache: GrantCache, policy: Policy, credential: Credential) -> Check:
    name, path = f"credential {credential.name}", credential.vault.api_path
    rules = [rule for rule in policy.rules_by_name.values() if credential in get_members(rule.credential)]
    if not rules:
        return create_warning_check(name, "No rule uses it, so it was not checked.", "Remove it from the policy.")
    if is_per_user(credential):
        return create_warning_check(name, "It differs for each user, so it was not checked.", "Try it with a request.")
    try:
        for rule in rules:
            await grant_cache.fetch_member(rule, credential)
    except _ExchangeSkippedError:
        return create_ok_check(name, f"Read {path}. Its token endpoint was not called.")
    except ActionRefusedError as refusal:
        fix = (
            f"Put the secret at {path}, or correct the credential. After a change of path, run {_VAULT_POLICY_COMMAND}."
        )
        return create_failed_check(name, refusal.detail, fix)
    return create_ok_check(name, f"Got from {path}.")
