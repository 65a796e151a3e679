"""The `credentials` block: a secret's location in Vault, and how it is injected into an action."""

from typing import Annotated, Literal

from outgate.model.base import Duration, Model, Name, doc
from outgate.model.credential_kinds.aws import Aws
from outgate.model.credential_kinds.base import CredentialKind
from outgate.model.credential_kinds.embedded import BodyField, MessageField, PathSegment
from outgate.model.credential_kinds.github_app import GithubApp
from outgate.model.credential_kinds.google import Google
from outgate.model.credential_kinds.oauth2 import OAuth2
from outgate.model.credential_kinds.postgres import PostgresLogin
from outgate.model.credential_kinds.service_account import ServiceAccount
from outgate.model.credential_kinds.ssh import SshKey, SshPassword
from outgate.model.credential_kinds.static import Basic, Bearer, ClientCertificate, Header, Query


class VaultLogin(Model, frozen=True):
    role: Annotated[str, doc("The role of Vault's Kubernetes auth method that the sidecar logs in as.")]
    auth_mount: Annotated[str, doc("Where that auth method is mounted.")] = "kubernetes"
    namespace: Annotated[str | None, doc("The Vault namespace to log in to.")] = None
    refresh: Annotated[Duration, doc("How often a secret in use is read again, or its lease renewed.")] = "30s"


class DynamicSecret(Model, frozen=True):
    parameters: Annotated[dict[str, str], doc("What the engine is asked for. With any, the request is a POST.")] = {}  # noqa: RUF012


class VaultSource(Model, frozen=True):
    mount: Annotated[str, doc("Where the secrets engine is mounted, such as kv or team/kv.")]
    path: Annotated[str | None, doc("The secret's path below the mount, as `vault kv get` takes it.")] = None
    key: Annotated[str | None, doc("The field of the secret that holds the value.")] = None
    kv_version: Annotated[Literal[1, 2], doc("The version of the KV engine.")] = 2
    namespace: Annotated[str | None, doc("The secret's Vault namespace, if not that of the login.")] = None
    sign_role: Annotated[str | None, doc("A role of Vault's SSH engine that signs a certificate.")] = None
    dynamic: Annotated[DynamicSecret | None, doc("Lease a dynamic secret for this session, instead of reading KV.")] = (
        None
    )

    @property
    def api_path(self) -> str:
        """The path below /v1/, which is also the one that a Vault policy names."""
        if self.sign_role is not None:
            return f"{self.mount}/sign/{self.sign_role}"
        if self.dynamic is None and self.kv_version == 2:
            return f"{self.mount}/data/{self.path}"
        return f"{self.mount}/{self.path}"


NO_VAULT = VaultSource("")


# The table of credential kinds.
class Injection(Model, frozen=True):
    bearer: Annotated[Bearer | None, doc("Send `Authorization: Bearer SECRET`.")] = None
    basic: Annotated[Basic | None, doc("Send HTTP basic authentication.")] = None
    header: Annotated[Header | None, doc("Send the secret in a named header.")] = None
    query: Annotated[Query | None, doc("Send the secret in a query parameter.")] = None
    path: Annotated[PathSegment | None, doc("Send the secret in the path.")] = None
    body: Annotated[BodyField | None, doc("Send the secret in a field of a JSON or form body.")] = None
    message: Annotated[MessageField | None, doc("Send the secret in a field of a WebSocket message.")] = None
    client_certificate: Annotated[ClientCertificate | None, doc("Present a TLS client certificate.")] = None
    oauth2: Annotated[OAuth2 | None, doc("Send an OAuth 2 access token, from a client secret or refresh token.")] = None
    google: Annotated[Google | None, doc("Send a Google service account's access token.")] = None
    github_app: Annotated[GithubApp | None, doc("Send an installation token for the rule's repositories.")] = None
    aws: Annotated[Aws | None, doc("Sign the request with AWS Signature Version 4.")] = None
    postgres: Annotated[PostgresLogin | None, doc("Log in to a PostgreSQL server.")] = None
    service_account: Annotated[
        ServiceAccount | None, doc("Send the pod's Kubernetes token, which only the sidecar mounts. Needs no vault.")
    ] = None
    ssh_password: Annotated[SshPassword | None, doc("Log in to an SSH server with a password.")] = None

    @property
    def selected_kinds(self) -> list[str]:
        return [kind for kind in self.__struct_fields__ if getattr(self, kind) is not None]


class ReplacedFields(Model, frozen=True):
    headers: Annotated[tuple[str, ...], doc("Headers to remove.")] = ()
    query: Annotated[tuple[str, ...], doc("Query parameters to remove.")] = ()


class Credential(Model, frozen=True):
    name: Annotated[Name, doc("The name that rules, cards and records use.")]
    vault: Annotated[VaultSource, doc("Where the secret is in Vault. Required, except for serviceAccount.")] = NO_VAULT
    inject: Annotated[
        Injection | None, doc("How the secret is added: exactly one field. An SSH key or certificate needs none.")
    ] = None
    replaces: Annotated[ReplacedFields, doc("Further fields in which the agent could send its own key.")] = (
        ReplacedFields()
    )
    env: Annotated[str | None, doc("A variable that the agent gets, holding a placeholder.")] = None
    placeholder: Annotated[str, doc("That variable's value, for SDKs that check a key's format.")] = (
        "outgate-placeholder"
    )
    approval: Annotated[Literal["none", "everyUse"], doc("everyUse holds each action that uses it.")] = "none"

    def __hash__(self) -> int:
        """The settings of some kinds contain a dict, which the generated hash would fail on."""
        return hash(self.name)

    @property
    def kind(self) -> str:
        if self.vault.sign_role is not None:
            return "ssh_certificate"
        return next(iter(self.inject.selected_kinds if self.inject else ()), "ssh_key")

    @property
    def settings(self) -> CredentialKind:
        """The struct of `kind`, which declares that kind's facts."""
        return getattr(self.inject, self.kind, SshKey())

    @property
    def uses_vault(self) -> bool:
        return not isinstance(self.settings, ServiceAccount)

    @property
    def key(self) -> str:
        """The field that holds the secret. It is empty only in an invalid policy."""
        return self.vault.key or self.settings.default_key

    def get_placeholder_variables(self) -> dict[str, str]:
        """Return the agent's placeholder environment variables, which its SDK needs to start."""
        return {**({self.env: self.placeholder} if self.env else {}), **self.settings.placeholders}


class CredentialList(Credential, frozen=True):
    """The credentials of a rule that lists several. Decisions, cards and records treat them as one, named `a,b`."""

    members: tuple[Credential, ...] = ()

    __hash__ = Credential.__hash__


def combine_credentials(members: tuple[Credential, ...]) -> Credential | None:
    if len(members) < 2:
        return next(iter(members), None)
    name = ",".join(member.name for member in members)
    strictest = next((member for member in members if member.approval != "none"), members[0])
    return CredentialList(name, strictest.vault, strictest.inject, approval=strictest.approval, members=members)


def get_members(credential: Credential | None) -> tuple[Credential, ...]:
    """The inverse of `combine_credentials`."""
    if isinstance(credential, CredentialList):
        return credential.members
    return (credential,) if credential else ()
