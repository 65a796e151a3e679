"""The table of typed matchers."""

from typing import Any

from outgate.protocols.http.matchers import MatcherKind, git, graphql, grpc, kubernetes, mcp

MATCHER_KINDS: tuple[MatcherKind[Any], ...] = (
    git.KIND,
    graphql.KIND,
    grpc.KIND,
    mcp.KIND,
    kubernetes.KIND,
)
