import json

from aiohttp import web

from tests.support.pod import run_pod
from tests.support.prerequisites import require_program


async def test_a_pods_sidecar_prints_each_decision_before_it_exits():
    async def respond_hello(request):
        return web.Response(text="hello")

    async with run_pod({"http": [{"name": "api", "hosts": ["http://api.test"]}]}) as pod:
        await pod.external.serve(80, respond_hello)
        await pod.check_output(require_program("curl"), "-s", "http://api.test/a?token=hunter2", "http://other.test/")
        assert await pod.stop_sidecar() == 0
        lines = [json.loads(line) for line in pod.log.read_text().splitlines() if line.startswith("{")]
    assert [(line["decision"], line["target"]) for line in lines] == [
        ("allowed", "GET http://api.test/a"),
        ("refused", "GET http://other.test/"),
    ]
