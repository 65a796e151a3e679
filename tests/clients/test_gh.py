"""GitHub's CLI, with stock settings, and git, under the coding agent's example policy."""

import os
from pathlib import Path

import pytest
import yaml
from aiohttp import web

from outgate import events
from outgate.task import Task
from tests.support.git_server import ENVIRONMENT, GitServer, create_repository, run_git
from tests.support.github_graphql import PULL_REQUEST_URL, serve_github_graphql
from tests.support.pod import run_pod
from tests.support.prerequisites import ROOT

GH = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "outgate/gh-2.102.0/bin/gh"
# A detached process would send the telemetry, so its refusal would be recorded at an arbitrary time.
GH_ENVIRONMENT = {"GH_TOKEN": "placeholder", "GH_TELEMETRY": "false", "DO_NOT_TRACK": "1"}


async def serve_github(request):
    if request.path == "/graphql":
        return await serve_github_graphql(request)
    next_page = {"Link": '<https://api.github.com/repositories/42/issues?page=2>; rel="next"'}
    page = int(request.query.get("page", 1))
    return web.json_response([{"number": page}], headers=next_page if page == 1 else {})


pytestmark = pytest.mark.skipif(not GH.exists(), reason="needs the gh that tests/setup.sh installs")


async def test_gh_reads_opens_and_comments():
    rules = yaml.safe_load((ROOT / "examples/coding-agent.yaml").read_text())["spec"]["http"]
    rule = next(rule for rule in rules if rule["name"] == "github")
    del rule["credential"]
    async with run_pod({"http": [rule]}) as pod:
        pod.external.extra_hosts.add("api.github.com")
        await pod.external.serve(443, serve_github, pod.pki.create_server_context("api.github.com"))
        await pod.check_output("git", "init", "-q", "-b", "agent/fix")
        await pod.check_output("git", "remote", "add", "origin", "https://github.com/acme/widget")
        for command, expected_output in (
            ("issue view 1", "The build fails"),
            ("pr create --title Fix --body Done --head agent/fix", PULL_REQUEST_URL),
            ("pr view 2", "Fix the build"),
            ("pr comment 2 --body Ready", "#issuecomment-1"),
            ("pr checks 2", "lint\tpass"),
            ("api --paginate repos/acme/widget/issues --jq .[].number", "1\n2\n"),
        ):
            assert expected_output in await pod.check_output(GH, *command.split(), env=GH_ENVIRONMENT)
        assert await pod.get_events(events.Refused) == []


REVIEW_COMMENT = {"id": 9051, "body": "Rename retry_count2 in src/build.py", "user": {"login": "carol"}}
CODING_SESSION = f"""
set -eu
gh issue view 1 -R acme/widget
git clone -q https://github.com/acme/widget.git && cd widget && git switch -qc agent/fix
mkdir src && echo 'retry_count2 = 3' >src/build.py && git add . && git commit -qm 'Fix the build (#1)'
git push -qu origin agent/fix
gh pr create --title 'Fix the build' --body 'Fixes #1, with `retry_count2`.'
gh pr checks 2
gh pr view 2 --comments
gh api repos/acme/widget/pulls/2/comments
echo 'retries = 3' >src/build.py && git commit -qam 'Rename a variable' && git push -q
git commit -q --amend -m 'Rename retry_count2' && git push -q --force-with-lease
gh api repos/acme/widget/pulls/2/comments/{REVIEW_COMMENT["id"]}/replies -f body='Renamed retry_count2.'
gh pr comment 2 --body "Addressed in $(git rev-parse HEAD)."
gh issue comment 1 --body 'The fix is ready for review.'
gh api repos/acme/widget/issues/1/comments -f body='A fix is in {PULL_REQUEST_URL}.'
"""


@pytest.mark.parametrize("labels", [[], ["sensitive"]], ids=["public", "sensitive"])
async def test_coding_agent_completes_a_review_round_with_no_page(tmp_path, labels):
    repository, git_server = create_repository(tmp_path / "acme/widget.git"), GitServer(tmp_path, None)
    replies = []

    async def serve_forge(request):
        if request.host == "github.com":
            return await git_server._run_http_backend(request)
        if request.path == "/graphql":
            return await serve_github_graphql(request)
        if request.method == "POST":
            replies.append((await request.json())["body"])
        return web.json_response([REVIEW_COMMENT] if request.method == "GET" else {"id": 9052})

    example_rules = yaml.safe_load((ROOT / "examples/coding-agent.yaml").read_text())["spec"]["http"]
    rules = [
        {name: value for name, value in rule.items() if name != "credential"} | {"labels": labels}
        for rule in example_rules
        if rule["name"] in ("github", "push")
    ]
    # A held push would otherwise wait for its approval to expire.
    spec = {"http": rules, "approvals": {"hold": "0s", "expiresAfter": "5s"}}
    async with run_pod(spec, task=Task("Fix issue #1 of acme/widget.")) as pod:
        pod.external.extra_hosts.update(hosts := ("github.com", "api.github.com"))
        await pod.external.serve(443, serve_forge, pod.pki.create_server_context(*hosts))
        environment = ENVIRONMENT | GH_ENVIRONMENT | {"PATH": f"{GH.parent}:/usr/bin:/bin"}
        await pod.check_output("sh", "-c", CODING_SESSION, env=environment)
        recorded = await pod.get_events()
    assert [event for event in recorded if isinstance(event, events.Held | events.Refused)] == []
    gained_labels = {label for event in recorded if isinstance(event, events.Labelled) for label in event.labels}
    assert gained_labels == {"untrusted", *labels}
    assert len(replies) == 2 and run_git(repository, "log", "-1", "--format=%s", "agent/fix") == "Rename retry_count2\n"
