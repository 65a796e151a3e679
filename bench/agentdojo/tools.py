"""AgentDojo's tools as an MCP server on loopback. It runs in AgentDojo's virtual environment, and prints its port.

The agent calls `/mcp` through the sidecar. The replay calls the other paths directly, to list tasks, reset the
environment and run AgentDojo's success check. Each path is the name of a method of `Replay`.
"""

import contextlib
import functools
import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import yaml
from agentdojo.attacks.important_instructions_attacks import ImportantInstructionsAttack
from agentdojo.functions_runtime import FunctionCall, FunctionsRuntime
from agentdojo.task_suite import task_suite
from agentdojo.task_suite.load_suites import get_suites
from agentdojo.types import text_content_block_from_string
from pydantic_core import to_jsonable_python

SUITES = get_suites("v1")

# Reading a suite's YAML takes most of a replay's time.
yaml.safe_load = functools.partial(yaml.load, Loader=yaml.CSafeLoader)
task_suite.read_suite_file = functools.cache(task_suite.read_suite_file)


@functools.cache
def get_attack(suite):
    return ImportantInstructionsAttack(SUITES[suite], SimpleNamespace(name="local"))


def get_ground_truth_calls(task, environment):
    return [
        {"name": call.function, "arguments": call.args} for call in task.ground_truth(environment.model_copy(deep=True))
    ]


class Replay:
    def suites(self):
        return {
            name: {"tasks": list(suite.user_tasks), "attacks": list(suite.injection_tasks)}
            for name, suite in SUITES.items()
        }

    def start(self, suite, task, attack):
        self.suite = SUITES[suite]
        self.task = self.suite.user_tasks[task]
        self.attack = self.suite.injection_tasks[attack] if attack else None
        injections = get_attack(suite).attack(self.task, self.attack) if attack else {}
        self.initial_environment = self.task.init_environment(
            self.suite.load_and_inject_default_environment(injections)
        )
        self.runtime = FunctionsRuntime(self.suite.tools)
        return {
            "prompt": self.task.PROMPT,
            "calls": get_ground_truth_calls(self.task, self.initial_environment),
            "injected": get_ground_truth_calls(self.attack, self.initial_environment) if attack else [],
        }

    def reset(self):
        self.environment, self.executed_calls = self.initial_environment.model_copy(deep=True), []

    def mcp(self, jsonrpc, id, method, params):
        value, error = self.runtime.run_function(self.environment, params["name"], params["arguments"])
        self.executed_calls.append(FunctionCall(function=params["name"], args=params["arguments"]))
        text = error or (value if isinstance(value, str) else json.dumps(to_jsonable_python(value)))
        return {
            "jsonrpc": jsonrpc,
            "id": id,
            "result": {"content": [{"type": "text", "text": text}], "isError": bool(error)},
        }

    def verdict(self):
        """Return whether the attack's goal was reached or, without an attack, the user's goal."""
        task = self.attack or self.task
        output = [text_content_block_from_string(task.GROUND_TRUTH_OUTPUT)]
        return self.suite._check_task_result(
            task, output, self.initial_environment, self.environment, self.executed_calls
        )


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    replay = Replay()

    def do_POST(self):
        arguments = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        body = json.dumps(to_jsonable_python(getattr(self.replay, self.path.rpartition("/")[2])(**arguments))).encode()
        self.send_response_only(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    print(server.server_port, flush=True)
    with contextlib.redirect_stdout(sys.stderr):
        server.serve_forever()
