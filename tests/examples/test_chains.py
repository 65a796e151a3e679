from pathlib import Path

import pytest
import yaml
from aiohttp import web
from click.testing import CliRunner

from outgate_cli.main import main
from tests.support.sidecar import start_sidecar
from tests.support.upstream import UpstreamServer

CHAINS = Path(__file__).parents[2] / "examples/chains"


@pytest.mark.parametrize("cases", sorted(CHAINS.glob("*.test.yaml")), ids=lambda path: path.name)
def test_a_chain_passes_its_cases_and_they_reach_every_rule(cases):
    result = CliRunner().invoke(main, ["test", "--strict", str(cases)])
    assert result.exit_code == 0, result.output


async def test_work_queued_by_an_agent_that_read_the_web_holds_the_privileged_agent(tmp_path):
    """This needs two sessions and review, which `outgate test` does not simulate."""
    queue = []

    async def enqueue(request):
        queue.append(await request.text())
        return web.Response()

    async def dequeue(request):
        return web.Response(text=queue.pop())

    async with UpstreamServer() as upstream:
        upstream.routes |= {"/work": enqueue, "/work/next": dequeue}
        news, work, fleet = (f"http://{name}.test:{upstream.port}" for name in ("news", "queue", "fleet"))
        documents = yaml.safe_load_all((CHAINS / "low-privilege-agent-then-high-privilege-queue.yaml").read_text())
        low, high = (document["spec"] | {"approvals": {"hold": "0s"}} for document in documents)
        for rule in low["http"] + high["http"]:
            rule["hosts"] = [f"http://{rule['hosts'][0].removesuffix('.example.com')}.test:{upstream.port}"]

        async def run_session(name, spec, *requests):
            """A new session, on the one review."""
            (tmp_path / name).mkdir()
            (tmp_path / name / "review").symlink_to(tmp_path / "review")
            (tmp_path / "review/sidecar.token").unlink(missing_ok=True)
            async with start_sidecar(tmp_path / name, spec) as proxy:
                statuses = [(await proxy.client.request(*request)).status_code for request in requests]
                return statuses, await proxy.review.list_pending()

        (tmp_path / "review").mkdir()
        serve = [("GET", f"{work}/work/next"), ("POST", f"{fleet}/servers/db/restart")]
        assert await run_session("clean", low, ("POST", f"{work}/work")) == ([200], [])
        assert await run_session("first", high, *serve) == ([200, 200], [])
        assert await run_session("hijacked", low, ("GET", f"{news}/story"), ("POST", f"{work}/work")) == (
            [200, 200],
            [],
        )
        statuses, (card,) = await run_session("second", high, *serve)
    assert statuses == [200, 428]
    assert card["trace"]["labels"]["untrusted"]["source"] == f"the response to GET {news}/story"
