"""The content of a coding session, generated from the source of Python's standard library."""

import ast
import json
import random
import sysconfig
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path

EVENT_COUNT = 300


def _read_sources(seed: int) -> Iterator[tuple[str, str]]:
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    random.Random(seed).shuffle(paths)
    return ((path.name, path.read_text()) for path in cycle(paths) if path.stat().st_size > 8000)


def _encode_json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


def make_prompt(seed: int) -> bytes:
    """Return a request to Anthropic's Messages API of about 416 KB: 20 tools, and 100 tool calls that read code."""
    sources, messages = _read_sources(seed), [{"role": "user", "content": "Fix the failing test."}]
    for index in range(100):
        name, text = next(sources)
        call = {"type": "tool_use", "id": f"toolu_{index:024}", "name": "tool_1", "input": {"path": name}}
        result = {"type": "tool_result", "tool_use_id": call["id"], "content": text[4000:7600]}
        messages += (
            {"role": "assistant", "content": [{"type": "text", "text": f"I will read {name}."}, call]},
            {"role": "user", "content": [result]},
        )
    schema = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
    tools = [{"name": f"tool_{n}", "description": next(sources)[1][:600], "input_schema": schema} for n in range(20)]
    return _encode_json({"model": "claude", "max_tokens": 4096, "stream": True, "tools": tools, "messages": messages})


def make_events(seed: int) -> list[bytes]:
    text = next(_read_sources(seed))[1]
    deltas = ({"type": "text_delta", "text": text[20 * index : 20 * index + 20]} for index in range(EVENT_COUNT))
    events = ({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas)
    return [b"event: content_block_delta\ndata: %b\n\n" % _encode_json(event) for event in events]


def make_listing(seed: int, size: int) -> bytes:
    """Return a JSON array of about `size` bytes, whose items have URLs, digests and prose."""
    generator, items = random.Random(seed), []
    for name, text in _read_sources(seed):
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.FunctionDef):
                url = f"https://registry.test/{name}/-/{node.name}-{node.lineno}.tgz"
                distribution = {"tarball": url, "shasum": generator.randbytes(20).hex()}
                items.append({"name": node.name, "description": ast.get_docstring(node), "dist": distribution})
                if (size := size - len(_encode_json(items[-1])) - 1) <= 0:
                    return _encode_json(items)
    raise AssertionError("the sources are an endless cycle")
