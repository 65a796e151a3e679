"""A GitHub App's installation token, which is limited to the repositories that a rule can reach."""

import re
from typing import Annotated, Literal
from urllib.parse import urlsplit

from outgate.model.base import doc
from outgate.model.credential_kinds.base import (
    CredentialKind,
    FieldErrors,
    TokenEndpoint,
)
from outgate.model.http import HttpRule

_REPOSITORY_NAME = re.compile(r"[A-Za-z0-9._-]{1,100}")


class GithubApp(CredentialKind, frozen=True):
    app_id: Annotated[int, doc("The app's id. The secret is its private key.")]
    installation_id: Annotated[int, doc("The id of the app's installation.")]
    api_url: Annotated[str, doc("The root of the REST API.")] = "https://api.github.com"
    repositories: Annotated[
        tuple[str, ...], doc("Names, with no owner, for rules that name none themselves. * is all of them.")
    ] = ()
    permissions: Annotated[
        dict[str, Literal["read", "write", "admin"]], doc("The token's permissions, such as issues: write.")
    ] = {}  # noqa: RUF012

    default_key = "private_key"

    def get_token_endpoint(self) -> TokenEndpoint:
        path = f"/app/installations/{self.installation_id}/access_tokens"
        return TokenEndpoint("apiUrl", self.api_url.rstrip("/") + path)

    def validate_settings(self) -> FieldErrors:
        for field, number in (("appId", self.app_id), ("installationId", self.installation_id)):
            if number < 1:
                yield (field,), f"{number} is not an id; copy it from the app's settings"
        for index, name in enumerate(self.repositories):
            if name != "*" and not _REPOSITORY_NAME.fullmatch(name):
                yield ("repositories", index), f"{name[:100]!r} is not a bare name; write widget for acme/widget"

    def validate_http_rule(self, rule: HttpRule) -> None:
        self.get_token_repositories(rule)

    def get_token_repositories(self, rule: HttpRule) -> tuple[str, ...]:
        """Return names with no owner, or none for the whole installation. Raises `ValueError`."""
        credential_repositories = {name.lower() for name in self.repositories}
        rule_repositories = _find_named_repositories(rule, urlsplit(self.api_url).path.rstrip("/"))
        if rule_repositories is None:
            if not credential_repositories:
                raise ValueError(
                    f'rule "{rule.name}" names no repository to narrow the token to; give it git.repos, or paths such '
                    "as /repos/OWNER/NAME/**, or set repositories on the credential"
                )
            return () if "*" in credential_repositories else tuple(sorted(credential_repositories))
        if (
            credential_repositories
            and "*" not in credential_repositories
            and (unlisted := rule_repositories - credential_repositories)
        ):
            raise ValueError(
                f'rule "{rule.name}" reaches "{min(unlisted)}"; add that to the credential\'s repositories'
            )
        return tuple(sorted(rule_repositories))


def _find_named_repositories(rule: HttpRule, api_root: str) -> set[str] | None:
    """Return the repository names that `rule` lists literally, or None if it can match anything else."""
    if rule.git is not None:
        names = [repo.rstrip("/").rpartition("/")[2].removesuffix(".git") for repo in rule.git.repos]
    else:
        matches = (re.match(rf"{re.escape(api_root)}/repos/(?!\*\*)[^/]+/([^/]+)", path) for path in rule.paths or ())
        names = [match[1] if match else "" for match in matches]
    return {name.lower() for name in names} if names and all(map(_REPOSITORY_NAME.fullmatch, names)) else None
