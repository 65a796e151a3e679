"""The configuration file. Each secret is the path of a file that is read at each use, so that it can be rotated."""

from collections import Counter
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PublicKey
from msgspec import Meta

from outgate.loader.yaml_parser import YamlError, parse_config
from outgate.model.base import Duration, Model, Name, doc, parse_duration
from outgate.records.encryption import MAX_READERS
from outgate.records.keys import InvalidKeyError, parse_auditor_public_keys
from outgate_review.errors import StartupError

Url = Annotated[str, Meta(pattern=r"^https?://[^\s/]+\S*$")]
Port = Annotated[int, Meta(ge=0, le=65535)]

MAX_AUDITORS = MAX_READERS - 1
"""Limit: Keys in `audit.auditors`. With more, review does not start."""
MIN_RETENTION_SECONDS = 3600
"""Limit: The shortest `audit.retention`. With a shorter one, review does not start."""
_SERVICE_ACCOUNT_DIR = "/var/run/secrets/kubernetes.io/serviceaccount"


class WebhookConfig(Model, frozen=True):
    url: Annotated[Url, doc("Where events are posted.")]
    secret_file: Annotated[str, doc("The signing secret, or several, one on each line.")]
    ca_file: Annotated[str | None, doc("CAs to trust instead of the public ones.")] = None


class SlackConfig(Model, frozen=True):
    channel: Annotated[str, doc("The Slack channel's id.")]
    token_file: Annotated[str, doc("The bot token.")]
    signing_secret_file: Annotated[str, doc("The app's signing secret.")]
    api_url: Annotated[Url, doc("The root of Slack's Web API.")] = "https://slack.com/api/"


class PagerDutyConfig(Model, frozen=True):
    routing_key_file: Annotated[str, doc("An Events API v2 integration key.")]
    severity: Annotated[Literal["critical", "error", "warning", "info"], doc("The severity of each alert.")] = (
        "critical"
    )
    url: Annotated[Url, doc("For the EU region, use events.eu.pagerduty.com.")] = (
        "https://events.pagerduty.com/v2/enqueue"
    )


class ChannelConfig(Model, frozen=True):
    name: Annotated[Name, doc("What a policy's `approvals.channel` names.")]
    namespaces: Annotated[tuple[str, ...], doc("Whose policies may use the channel. Others get `defaultChannel`.")] = (
        "*",
    )
    flood_after: Annotated[int, Meta(ge=0), doc("How many pending cards of one session are announced singly.")] = 3
    webhook: Annotated[WebhookConfig | None, doc("A channel has exactly one of these three.")] = None
    slack: Annotated[SlackConfig | None, doc("A Slack channel.")] = None
    pagerduty: Annotated[PagerDutyConfig | None, doc("A PagerDuty service.")] = None

    def __post_init__(self) -> None:
        if sum(kind is not None for kind in (self.webhook, self.slack, self.pagerduty)) != 1:
            raise ValueError(f'channel "{self.name}" needs exactly one of webhook, slack and pagerduty')

    def matches_namespace(self, namespace: str) -> bool:
        return any(fnmatchcase(namespace, pattern) for pattern in self.namespaces)


class UserConfig(Model, frozen=True):
    name: Annotated[str, doc("The person's name on cards and in records.")]
    groups: Annotated[tuple[str, ...], doc("Groups for a policy's `approvers`. RBAC ignores them.")] = ()
    aliases: Annotated[tuple[str, ...], doc("The person's other names.")] = ()
    slack: Annotated[str | None, doc("The person's Slack member ID.")] = None


class OidcConfig(Model, frozen=True):
    issuer: Annotated[Url, doc("The provider. Login uses the authorization code flow with PKCE.")]
    client_id: Annotated[str, doc("The client's id.")]
    client_secret_file: Annotated[str, doc("The client's secret.")]
    ca_file: Annotated[str | None, doc("CAs to trust instead of the public ones.")] = None
    scopes: Annotated[
        tuple[str, ...] | None,
        doc("Requested with `openid`. Default: `email`, and `groups` if the provider offers it."),
    ] = None
    username_claim: Annotated[str, doc("The claim that names the person, from the ID token or UserInfo.")] = "email"
    username_prefix: Annotated[str, doc("As the API server has it.")] = ""
    groups_claim: Annotated[str, doc("The claim with the groups. Those that start with `system:` are dropped.")] = (
        "groups"
    )
    groups_prefix: Annotated[str, doc("As the API server has it.")] = ""
    login_lasts: Annotated[Duration, doc("Groups are read at login, so a change can take this long.")] = "8h"


class DatabaseConfig(Model, frozen=True):
    path: Annotated[str, doc("The SQLite file.")] = "/data/review.db"
    url_file: Annotated[str | None, doc("A file with a PostgreSQL URL, which replaces SQLite.")] = None


class AuditConfig(Model, frozen=True):
    retention: Annotated[Duration | None, doc("How long an idle session's records are kept. Default: for ever.")] = None
    capacity_gib: Annotated[
        Annotated[float, Meta(gt=0)] | None, doc("How much of PostgreSQL records may fill. Default: 5.")
    ] = msgspec.field(default=None, name="capacityGiB")
    auditors: Annotated[tuple[str, ...], doc("Public keys, as PEM, that records are sealed to.")] = ()
    review_reads: Annotated[bool | None, doc("Whether review can open records. Default: only with no auditor.")] = None
    other_key_files: Annotated[tuple[str, ...], doc("Other root keys, during and after a rotation.")] = ()

    def __post_init__(self) -> None:
        if len(self.parse_auditor_keys()) > MAX_AUDITORS:
            raise ValueError(f"auditors: there can be {MAX_AUDITORS} keys at most")
        if self.review_reads is False and not self.auditors:
            raise ValueError(
                "reviewReads: false requires at least one auditor, or no key could decrypt records; add an auditor"
            )
        if self.retention and parse_duration(self.retention) < MIN_RETENTION_SECONDS:
            raise ValueError("retention: the minimum is 1h; omit it to keep everything")

    def parse_auditor_keys(self) -> list[X25519PublicKey]:
        try:
            return [key for pem in self.auditors for key in parse_auditor_public_keys(pem.encode())]
        except InvalidKeyError as error:
            raise ValueError(f"auditors: each {error}; `outgate audit keygen` makes one") from None


class TlsConfig(Model, frozen=True):
    cert_file: Annotated[str, doc("The certificate.")]
    key_file: Annotated[str, doc("Its private key.")]


class SecretName(Model, frozen=True):
    namespace: Annotated[str, doc("The Secret's namespace.")]
    name: Annotated[str, doc("The Secret's name.")]


class KubernetesConfig(Model, frozen=True):
    url: Annotated[Url, doc("The API server.")] = "https://kubernetes.default.svc"
    ca_file: Annotated[str, doc("Its CA.")] = f"{_SERVICE_ACCOUNT_DIR}/ca.crt"
    token_file: Annotated[str, doc("Review's token.")] = f"{_SERVICE_ACCOUNT_DIR}/token"


class ListenConfig(Model, frozen=True):
    host: Annotated[str | None, doc("The address to bind. Default: all.")] = None
    https: Annotated[Port, doc("The port that serves everything.")] = 8443
    http: Annotated[Port | None, doc("The port that serves all but sidecars. `null` disables it.")] = 8080
    metrics: Annotated[Port, doc("The port of `/metrics`, `/live` and `/ready`.")] = 9090


class ReviewConfig(Model, frozen=True):
    url: Annotated[
        Annotated[str, Meta(pattern=r"^https?://[^\s/?#@]+/?$")] | None,
        doc("Where people and channels reach review, with no path."),
    ] = None
    service_url: Annotated[Url | None, doc("The address in the cluster, for decisions if `url` is not set.")] = None
    channels: Annotated[tuple[ChannelConfig, ...], doc("Where cards are sent.")] = ()
    default_channel: Annotated[Name | None, doc("The channel of a policy that names none, or an unavailable one.")] = (
        None
    )
    people: Annotated[tuple[UserConfig, ...], doc("Each person's names.")] = ()
    oidc: Annotated[OidcConfig | None, doc("The page's login. With `url`, it enables the page.")] = None
    body_retention: Annotated[Duration, doc("How long a held body and its excerpts outlive the card's expiry.")] = "24h"
    lease: Annotated[Duration, doc("How long a sidecar continues without hearing from review.")] = "15m"
    audit: Annotated[AuditConfig, doc("Keys and retention of records.")] = AuditConfig()
    database: Annotated[DatabaseConfig, doc("Where everything is stored.")] = DatabaseConfig()
    key_secret: Annotated[SecretName | None, doc("The Secret with the root key, which review fills once.")] = None
    key_file: Annotated[str | None, doc("Instead of `keySecret`, a file of 32 characters or more.")] = None
    tls: Annotated[TlsConfig | None, doc("Required. Reloaded when the files change.")] = None
    listen: Annotated[ListenConfig, doc("Addresses and ports.")] = ListenConfig()
    kubernetes: Annotated[KubernetesConfig, doc("The cluster that authenticates and authorizes callers.")] = (
        KubernetesConfig()
    )

    def __post_init__(self) -> None:
        names = [channel.name for channel in self.channels]
        if len(set(names)) < len(names):
            raise ValueError(f'channels: two are named "{max(names, key=names.count)}"; rename one')
        if self.default_channel not in (None, *names):
            raise ValueError(f'defaultChannel: "{self.default_channel}" is not in channels; add it there')
        user_names = [
            name
            for user in self.people
            for name in {*map(self._normalize_name, (user.name, *user.aliases)), user.slack}
        ]
        for name, count in Counter(filter(None, user_names)).items():
            if count > 1:
                raise ValueError(f'people: "{name}" stands for two people; give it to one')
        if parse_duration(self.lease) < 0.1:
            raise ValueError(f"lease: {self.lease} is below the minimum of 0.1 s; the default is 15m")
        if self.oidc and not self.url:
            raise ValueError("oidc: needs url, the address at which people reach the page")

    def find_channel(self, name: str | None, namespace: str) -> ChannelConfig | None:
        return next(
            (channel for channel in self.channels if channel.name == name and channel.matches_namespace(namespace)),
            None,
        )

    def get_page_url(self, path: str) -> str | None:
        """Return the absolute URL of `path`, or None if the page is not served."""
        return self.url.rstrip("/") + path if self.url and self.oidc else None

    def resolve_identity(self, name: str) -> str:
        """Return a canonical name that is equal for all aliases of one user."""
        normalized = self._normalize_name(name)
        return next(
            (
                self._normalize_name(user.name)
                for user in self.people
                if normalized in map(self._normalize_name, user.aliases)
            ),
            normalized,
        )

    def _normalize_name(self, name: str) -> str:
        return name.removeprefix(self.oidc.username_prefix if self.oidc else "").strip().casefold()


def load_config(path: Path) -> ReviewConfig:
    try:
        return parse_config(path.read_bytes(), ReviewConfig)
    except YamlError as error:
        raise StartupError(f"{path}:{error.line}: {error}") from None


def read_secret(file: str) -> str:
    if not (text := Path(file).read_text().strip()):
        raise StartupError(f"{file} is empty; put the secret in it")
    return text
