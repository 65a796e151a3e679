"""A fake of GitHub's GraphQL API, with one repository, one issue and one pull request."""

from aiohttp import web
from graphql import language as ast
from graphql import parse

REPOSITORY_ID, ISSUE_ID, PULL_REQUEST_ID = "R_kgDOwidget", "I_kwDOissue", "PR_kwDOpull"
PULL_REQUEST_URL = "https://github.com/acme/widget/pull/2"

_PULL_REQUEST = {
    "__typename": "PullRequest",
    "id": PULL_REQUEST_ID,
    "number": 2,
    "url": PULL_REQUEST_URL,
    "title": "Fix the build",
    "state": "OPEN",
    "headRefName": "agent/fix",
    "baseRefName": "main",
}
_CHECK = {"__typename": "CheckRun", "name": "lint", "status": "COMPLETED", "conclusion": "SUCCESS"}
_COMMITS = {"nodes": [{"commit": {"statusCheckRollup": {"contexts": {"nodes": [_CHECK]}}}}]}
_ISSUE = {"__typename": "Issue", "id": ISSUE_ID, "number": 1, "title": "The build fails", "state": "OPEN"}
_ISSUE["url"] = "https://github.com/acme/widget/issues/1"
_ROOT = {
    "repository": {
        "id": REPOSITORY_ID,
        "name": "widget",
        "owner": {"login": "acme"},
        "hasIssuesEnabled": True,
        "viewerPermission": "WRITE",
        "defaultBranchRef": {"name": "main"},
        "issueOrPullRequest": _ISSUE,
        "pullRequest": _PULL_REQUEST | {"commits": _COMMITS},
        "pullRequests": {"nodes": []},
    },
    "node": {"commits": _COMMITS},
    "viewer": {"login": "agent"},
    "__type": {"fields": [], "enumValues": []},
    "createPullRequest": {"pullRequest": _PULL_REQUEST},
    "addComment": {"commentEdge": {"node": {"url": f"{PULL_REQUEST_URL}#issuecomment-1"}}},
}


def _resolve_selections(selection_set, value, fragments):
    """A field that `value` lacks is null."""
    if isinstance(value, list):
        return [_resolve_selections(selection_set, item, fragments) for item in value]
    if selection_set is None or value is None:
        return value
    result = {}
    for node in selection_set.selections:
        if isinstance(node, ast.FieldNode):
            field_value = _resolve_selections(node.selection_set, value.get(node.name.value), fragments)
            result[(node.alias or node.name).value] = field_value
        else:
            fragment = fragments[node.name.value] if isinstance(node, ast.FragmentSpreadNode) else node
            if value.get("__typename") in (None, fragment.type_condition.name.value):
                result |= _resolve_selections(fragment.selection_set, value, fragments)
    return result


async def serve_github_graphql(request: web.Request) -> web.Response:
    definitions = parse((await request.json())["query"]).definitions
    fragments = {node.name.value: node for node in definitions if isinstance(node, ast.FragmentDefinitionNode)}
    (operation,) = (node for node in definitions if isinstance(node, ast.OperationDefinitionNode))
    return web.json_response({"data": _resolve_selections(operation.selection_set, _ROOT, fragments)})
