"""The GraphQL of `github-pull-requests/v2` stays within the listed repositories."""

import pytest

from tests.support.policies import compile_http_policy, decide_request

OWN_REPOSITORY = 'repository(owner: "Acme", name: "widget")'


@pytest.fixture(scope="module")
def decide_query():
    policy = compile_http_policy({"preset": "github-pull-requests/v2", "with": {"repos": ["acme/widget"]}})
    return lambda query: decide_request(policy, "POST /graphql", {"query": query})


def test_listed_fields_of_a_listed_repository_are_a_read(decide_query):
    decision = decide_query(f"{{ {OWN_REPOSITORY} {{ pullRequest(number: 1) {{ title author {{ login }} }} }} }}")
    assert (decision.effect, decision.class_) == ("allow", "read")


@pytest.mark.parametrize(
    ("selection", "unlisted_path"),
    [
        ('owner { repository(name: "other") { id } }', "repository.owner.repository.id"),
        ("parent { pullRequests { nodes { body } } }", "repository.parent.pullRequests.nodes.body"),
        ("pullRequest { author { ... on User { issues { nodes { body } } } } }", "pullRequest.author.issues.nodes"),
        ("pullRequest { headRepository { object { id } } }", "pullRequest.headRepository.object.id"),
        ("pullRequest { id: body }", "pullRequest.id:body"),
        ("pullRequest: parent { id }", "pullRequest:parent.id"),
        ("...forks", "repository.forks.nodes.id"),
    ],
)
def test_path_to_another_repository_is_refused_by_name(decide_query, selection, unlisted_path):
    fragment = "fragment forks on Repository { forks { nodes { id } } }"
    decision = decide_query(f"{{ {OWN_REPOSITORY} {{ id {selection} }} }} {fragment}")
    assert decision.effect == "deny"
    assert unlisted_path in decision.detail


@pytest.mark.parametrize(
    "query",
    [
        '{ repository(owner: "acme", name: "widgets") { id } }',
        f'{{ {OWN_REPOSITORY} {{ id }} repository(owner: "acme", name: "other") {{ id }} }}',
        '{ search(query: "a") { issueCount } }',
        '{ node(id: "PR_other") { ... on PullRequest { comments { nodes { body } } } } }',
        'mutation { addComment(input: {subjectId: "I_other", body: "a"}) { commentEdge { node { url } } } }',
        'mutation { createPullRequest(input: {repositoryId: "R_other", headRefName: "a"}) { pullRequest { id } } }',
        'mutation { mergePullRequest(input: {pullRequestId: "PR_own"}) { clientMutationId } }',
        f"{{ {OWN_REPOSITORY} {{ ...cycle }} }} fragment cycle on Repository {{ id ...cycle ...cycle }}",
    ],
)
def test_other_targets_are_not_allowed(decide_query, query):
    assert decide_query(query).effect != "allow"


def test_several_root_fields_can_share_a_credential_with_mapping_settings():
    inject = {"oauth2": {"tokenUrl": "https://id.test/token", "clientId": "agent"}}
    credentials = [{"name": "github", "vault": {"mount": "kv", "path": "github"}, "inject": inject}]
    entry = {"preset": "github-read/v2", "with": {"repos": ["acme/widget"]}, "credential": "github"}
    query = {"query": f"{{ {OWN_REPOSITORY} {{ id }} {OWN_REPOSITORY} {{ name }} }}"}
    assert decide_request(compile_http_policy(entry, credentials=credentials), "POST /graphql", query).effect == "allow"
