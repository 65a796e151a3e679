"""Matches git's smart HTTP, and LFS, by repository and ref."""

from collections.abc import Sequence

from outgate.action import ActionPart
from outgate.git.access import GitAccess
from outgate.model.base import Effect
from outgate.model.rule import GitSpec
from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.git_requests import format_refusal_response, parse_request_parts
from outgate.protocols.http.matchers import MatcherKind, RefusalResponse
from outgate.reasons import ActionRefusedError


class GitMatcher(GitAccess):
    def parse_parts(self, action: HttpAction, path: str) -> Sequence[ActionPart]:
        return self.check_repo_variants(parse_request_parts(action, path))


def _format_refusal(action: HttpAction, refusal: ActionRefusedError, problem: bytes) -> RefusalResponse | None:
    response = format_refusal_response(action, refusal)
    return RefusalResponse(*response) if response else None


KIND = MatcherKind[GitSpec](
    name="git",
    get_spec=lambda rule: rule.git,
    build=lambda spec, effect, report: GitMatcher(spec, effect is Effect.DENY, report),
    default_methods=frozenset({"GET", "HEAD", "POST", "PUT"}),
    default_paths=None,
    cel_variables={},
    guard_document=None,
    streams=True,
    supports_upgrade=False,
    reads_query=False,
    checks_variants=True,
    has_tool_results=False,
    format_refusal=_format_refusal,
    generate_examples=lambda spec, arguments, fill_pattern: (),
)
