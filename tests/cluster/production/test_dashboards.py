"""Every dashboard query returns data from a real Prometheus after allowed, refused and approved requests."""

import json
import math
import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from tests.cluster.cluster import poll_until
from tests.support.monitoring import get_panel_queries


def test_every_dashboard_query_returns_data(team, external, release):
    post = team.make_rule("post", methods=["POST"], effect="approve", **{"class": "write"})
    spec = {"approvals": {"channel": "on-call"}, "budget": {"requests": 10_000}}
    model = team.make_rule("model", methods=["POST"], meter="openai", **{"class": "read"})
    team.apply_policy(
        http=[model, team.make_rule("read", credential="api"), post], **spec, **team.make_credential_spec()
    )
    (agent,) = team.launch_pods(team.make_pod())
    external.set_scrape_targets(team, release)
    # A panel's `or vector(0)` would hide an empty result.
    empty = {title: query.removesuffix(" or vector(0)") for title, query in get_panel_queries(namespace=team.name)}

    def query_dashboards():
        """Send traffic, which rate() needs between scrapes, and remove the queries that return data from `empty`."""
        assert agent.curl("GET", "https://api.test/read")[0] == 200
        assert agent.curl("POST", "https://api.test/model")[0] == 200
        assert agent.curl("GET", "https://other.test/")[0] == 403
        team.kubectl("apply", "--dry-run=server", "--filename=-", input=json.dumps(team.make_pod("another")))
        for title, expression in list(empty.items()):
            if any(not math.isnan(value) for _, value in external.query_prometheus(expression)):
                del empty[title]

    path = f"/post/{secrets.token_hex(6)}"
    with ThreadPoolExecutor() as pool:
        response = pool.submit(agent.curl, "POST", f"https://api.test{path}")
        approval = external.wait_for_approval(path)
        poll_until(
            lambda: external.query_prometheus(f'outgate_review_approvals_pending{{agent_namespace="{team.name}"}}')
        )
        query_dashboards()
        external.send_decision(approval, "approve")
        assert response.result()[0] in (200, 428)
    with suppress(AssertionError):
        poll_until(lambda: query_dashboards() or not empty)
    assert not empty
