from hashlib import sha256
from pathlib import Path

import msgspec
import pytest

from outgate.loader.documents import load_spec
from outgate.loader.lint import lint_policy
from outgate.presets import PRESETS
from tests.support.policies import compile_http_policy, decide_request, get_policy_error

FORM = {"content-type": "application/x-www-form-urlencoded"}
REQUIRED = {"repos": ["acme/widget"], "projects": ["acme/widget"], "channels": ["C0001"]}
OPTIONAL = {"basePath": "/base", "allowRemote": True, "models": ["m"], "modules": ["ex.test/A"], "namespaces": ["a"]}
# A line here changes only when a preset is tightened. To permit more, add a version.
RELEASED_DIGESTS = dict(line.split() for line in Path(__file__).with_name("presets.sha256").read_text().splitlines())


def build_entry(name, values=REQUIRED, **parameters):
    fields = PRESETS[name if "/" in name else f"{name}/v1"].__struct_encode_fields__
    return {"preset": name, "with": {key: value for key, value in values.items() if key in fields} | parameters}


def compute_fingerprint(name):
    hosts = {"hosts": []} if PRESETS[name].hosts else {}
    specs = [
        compile_http_policy({**build_entry(name, values), **hosts}).spec.http
        for values in (REQUIRED, REQUIRED | OPTIONAL)
    ]
    return sha256(msgspec.json.encode(specs, order="sorted")).hexdigest()


def test_released_preset_never_changes():
    assert {name: compute_fingerprint(name) for name in PRESETS} == RELEASED_DIGESTS


@pytest.mark.parametrize("name", PRESETS)
def test_preset_expands_to_ordinary_rules_and_its_bare_name_means_the_first_version(name):
    policy = compile_http_policy(build_entry(name))
    assert all(rule.preset is None for rule in policy.spec.http)
    assert lint_policy(policy) == []
    assert load_spec(msgspec.json.decode(msgspec.json.encode(policy.spec))).spec == policy.spec
    bare_name_spec = compile_http_policy(build_entry(name.partition("/")[0])).spec
    assert bare_name_spec == policy.spec or not name.endswith("/v1")


@pytest.mark.parametrize(
    ("rule", "expected_message"),
    [
        ("preset: antropic", 'did you mean "anthropic"?'),
        ("preset: cargo/v2", 'did you mean "cargo/v1"?'),
        ("preset: npm, hosts: []", 'http[1].hosts: the preset "npm" has no default host'),
        ("preset: github-read", 'http[1].with.repos: "repos" is required'),
        ("preset: github-read, with: {repos: []}", "too short"),
        ("preset: github-read, with: {repos: ['**']}", "write OWNER/NAME"),
        ("preset: openai, methods: [DELETE]", "http[1].methods: the preset"),
        ("preset: openai, effect: deny", "a preset only permits"),
        ("preset: openai, credential: nope", "http[1].credential"),
        ("with: {a: 1}", "names no preset"),
        ("paths: [a]", "http[1].paths[0]"),
    ],
)
def test_preset_error_is_reported_once_at_source_entry(rule, expected_message):
    assert get_policy_error(build_entry("github-pull-requests"), rule).count(expected_message) == 1


def build_model_request(*content, key="messages", **fields):
    return {"model": "m", key: [{"role": "user", "content": list(content)}], **fields}


URL = "https://elsewhere.test/?q=data"
# The agent's own tools and their results may use any key.
AGENT_TOOL_SCHEMA = {
    "type": "object",
    "properties": {"Type": {}, "url": {}, "tools": {}, "image_url": {}, "source": {"type": "url"}},
}
IMAGE = {"type": "image", "source": {"type": "url", "url": URL}}
MODELS = {
    "anthropic": (
        "/v1/messages?beta=true",
        [
            build_model_request(
                {"type": "image", "source": {"type": "base64", "data": ""}}, {"type": "text", "text": f"{URL}\0"}
            ),
            build_model_request(
                {"type": "tool_use", "input": IMAGE},
                tools=[{"name": "a", "input_schema": AGENT_TOOL_SCHEMA}, {"type": "bash_20250124"}],
            ),
        ],
        [
            build_model_request(IMAGE),
            build_model_request(
                {
                    "type": "tool_result",
                    "content": [{"type": "document", "source": {"type": "content", "content": [IMAGE]}}],
                }
            ),
            build_model_request(
                {
                    "type": "tool_addition",
                    "tool": {"type": "tool_definition", "definition": {"type": "web_fetch_20250910"}},
                }
            ),
            *(
                build_model_request(tools=[{"type": kind}])
                for kind in ("web_search_20250305", "code_execution_20250825", "new_20300101")
            ),
            build_model_request(mcp_servers=[{"url": URL}]),
            build_model_request(container={"skills": [{"type": "custom", "skill_id": "a"}]}),
        ],
    ),
    "openai": (
        "/v1/responses",
        [
            build_model_request({"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}),
            build_model_request(
                key="input",
                tools=[
                    {"type": "function", "parameters": AGENT_TOOL_SCHEMA},
                    {"type": "shell", "environment": {"type": "local"}},
                ],
            ),
            build_model_request(
                tools=[{"type": "function", "function": {"name": "a", "parameters": AGENT_TOOL_SCHEMA}}]
            ),
        ],
        [
            build_model_request({"image_url": {"url": URL}}),
            *(build_model_request({key: URL}, key="input") for key in ("image_url", "file_url")),
            *(build_model_request(tools=[{"type": kind}]) for kind in ("web_search", "mcp", "code_interpreter")),
            build_model_request(tools=[{"type": "shell", "environment": {"type": "container_auto"}}]),
            build_model_request(input=[{"type": "additional_tools", "tools": [{"type": "mcp", "server_url": URL}]}]),
            build_model_request(web_search_options={}),
            build_model_request(data_sources=[{"type": "azure_search", "parameters": {"endpoint": URL}}]),
            build_model_request(prompt={"id": "stored"}),
            build_model_request(model="gpt-4o-search-preview"),
        ],
    ),
    "gemini": (
        "/v1beta/models/m:streamGenerateContent?alt=sse",
        [
            {
                "contents": [{"parts": [{"text": URL}]}],
                "tools": [{"function_declarations": [{"parameters": AGENT_TOOL_SCHEMA}]}],
            }
        ],
        [
            {"contents": [{"parts": [{"fileData": {"fileUri": URL}}]}]},
            {"tools": [{"urlContext": {}}]},
            {"tools": {"google_search": {}}},
        ],
    ),
    "bedrock": (
        "/model/arn%3Aaws%3Abedrock%3A%3Aprofile%2Fm/converse",
        [
            build_model_request(
                {"text": URL}, toolConfig={"tools": [{"toolSpec": {"inputSchema": {"json": AGENT_TOOL_SCHEMA}}}]}
            )
        ],
        [
            build_model_request({"image": {"source": {"s3Location": {"uri": "s3://a/b"}}}}),
            build_model_request(toolConfig={"tools": [{"systemTool": {}}]}),
        ],
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_model_preset_refuses_urls_and_remote_tools_without_allow_remote(name):
    path, local, remote = MODELS[name]
    local_policy, remote_policy = (
        compile_http_policy(build_entry(name)),
        compile_http_policy(build_entry(name, allowRemote=True)),
    )
    for bodies, classes in ((local, ["read", "read"]), (remote, [None, "disclose"])):
        for body in bodies:
            assert [
                decide_request(policy, f"POST {path}", body).class_ for policy in (local_policy, remote_policy)
            ] == classes, body


def test_url_under_key_variant_is_refused():
    body = {"contents": [{"parts": [{"file_data": {"file_uri": URL}}]}]}
    assert (
        decide_request(compile_http_policy(build_entry("gemini")), "POST /v1beta/models/m:generateContent", body).effect
        == "deny"
    )
    assert (
        decide_request(
            compile_http_policy(build_entry("anthropic")),
            "POST /v1/messages",
            build_model_request(Tools=[{"type": "web_search_1"}]),
        ).effect
        == "deny"
    )


def test_model_preset_denies_unlisted_model():
    policy = compile_http_policy(build_entry("openai", models=["m"]), build_entry("gemini", models=["m"]))
    for model, effect in (("m", "allow"), ("n", "deny")):
        assert decide_request(policy, "POST /v1/chat/completions", {"model": model}).effect == effect
        assert decide_request(policy, f"POST /v1beta/models/{model}:generateContent", {}).effect == effect


@pytest.mark.parametrize("allow_remote", [False, True])
def test_anthropic_preset_denies_unlisted_fallback_and_advisor_models(allow_remote):
    policy = compile_http_policy(build_entry("anthropic", models=["m"], allowRemote=allow_remote))
    for fields, effect in (
        ({"fallbacks": [{"model": "m"}]}, "allow"),
        ({"fallbacks": [{"model": "m"}, {"model": "n"}]}, "deny"),
        ({"fallbacks": "default"}, "deny"),
        ({"tools": [{"type": "advisor_20260301", "model": "n"}]}, "deny"),
    ):
        assert decide_request(policy, "POST /v1/messages", {"model": "m", **fields}).effect == effect, fields


def test_refusal_names_the_remote_tool_and_the_settings_that_resolve_it():
    request = "POST /v1/responses", build_model_request(tools=[{"type": "function"}, {"type": "web_search"}])
    detail = decide_request(compile_http_policy(build_entry("openai")), *request).detail
    assert all(word in detail for word in ("web_search", "allowRemote", "dropRemoteTools"))
    policy = compile_http_policy(build_entry("openai", dropRemoteTools=True))
    assert decide_request(policy, *request).class_ == "read"
    assert decide_request(policy, request[0], request[1] | {"prompt": {"id": "stored"}}).effect == "deny"


@pytest.mark.parametrize(
    ("entry", "request_", "expected_words"),
    [
        (build_entry("openai", models=["m"]), ["POST /v1/responses", {"model": "other"}], "'other' models"),
        (build_entry("gemini", models=["m"]), ["POST /v1beta/models/other:generateContent", {}], "other models"),
        (build_entry("gemini"), ["POST /v1/models/m:generateContent", {}], "/v1/models gemini/v2"),
        (build_entry("anthropic"), ["POST /v1/messages", {"container": "c"}], "/container allowRemote"),
        (
            build_entry("anthropic"),
            ["POST /v1/messages", {"tools": [{"type": "browser_toolset_20260801"}]}],
            "browser_toolset_20260801 anthropic/v2",
        ),
        (build_entry("openai"), ["POST /v1/responses", {"data_sources": [{}]}], "/data_sources allowRemote"),
        (build_entry("openai"), ["GET /v1/responses/resp_1"], "resp_1 openai/v2"),
        (build_entry("bedrock"), ["POST /model/m/invoke", {}], "/invoke bedrock/v2"),
        (build_entry("github-read"), ["GET /repos/acme/other"], "acme/other repos"),
        (build_entry("github-read"), ["GET /repos/acme/widget/branches/main/protection"], "settings own."),
        (build_entry("github-read"), ["POST /graphql", {}], "/graphql github-read/v2"),
        (build_entry("gitlab-read"), ["GET /api/v4/projects/acme%2Fwidget/issues?sudo=root"], "sudo, own."),
        (build_entry("slack-read"), ["GET /api/conversations.info?channel=C0002"], "conversations.info channels"),
        (build_entry("npm"), ["GET /pnpm/10.1.0"], "/pnpm/10.1.0 npm/v2"),
        (build_entry("go", modules=["ex.test/a"]), ["GET /ex.test/b/@v/list"], "ex.test/b modules"),
        (build_entry("npm") | {"hint": "Ask in #platform."}, ["PUT /a"], "PUT #platform"),
    ],
)
def test_refusal_names_what_was_refused_and_the_setting_that_permits_it(entry, request_, expected_words):
    detail = decide_request(compile_http_policy(entry), *request_).detail
    assert [word for word in expected_words.split() if word not in detail] == []


def test_each_later_version_states_its_additions():
    assert [name for name, preset in PRESETS.items() if bool(preset.additions) == name.endswith("/v1")] == []


def test_each_turn_of_a_thread_is_evaluated_like_any_call():
    """The provider holds only the messages. Tools, servers and the model are sent with every turn."""
    policy = compile_http_policy(build_entry("anthropic", models=["m"]))
    turn = build_model_request(thread={"type": "continue", "previous_message_id": "msg_1"})
    changes = {}, {"tools": [{"type": "web_fetch_20250910"}]}, {"container": "c"}, {"model": "n"}
    decisions = [decide_request(policy, "POST /v1/messages", turn | change) for change in changes]
    assert [decision.effect for decision in decisions] == ["allow", "deny", "deny", "deny"]
    assert decisions[0].model_call.max_input > 10**6


def test_go_preset_permits_only_the_public_proxys_bucket():
    policy = compile_http_policy({"preset": "go/v2", "hosts": ["proxy.golang.org"]})
    assert [(rule.hosts, rule.paths) for rule in policy.spec.http[1:]] == [
        (("storage.googleapis.com",), ("/proxy-golang-org-prod/**/*.zip",))
    ]
    assert len(compile_http_policy(build_entry("go/v2")).spec.http) == 1


BEDROCK_REQUEST = build_model_request(anthropic_version="bedrock-2023-05-31")
GITHUB_REPO, GITLAB_PROJECT = "/repos/acme/widget", "/api/v4/projects/acme%2Fwidget"
MESSAGE_WITHOUT_UNFURLING = {"channel": "C0001", "text": "a", "unfurl_links": False, "unfurl_media": False}


@pytest.mark.parametrize(
    ("name", "request_", "class_"),
    [
        ("anthropic", ["POST /v1/files", {}], None),
        ("openai", ["GET /v1/models"], "read"),
        *(
            (name, ["POST /v1/messages", build_model_request(tools=[{"type": tool_type}])], class_)
            for name, class_ in (("anthropic", None), ("anthropic/v2", "read"))
            for tool_type in ("browser_toolset_20260801", "tool_search_tool_regex", "tool_search_tool_bm25")
        ),
        ("openai", ["GET /v1/responses/resp_1"], None),
        ("openai/v2", ["GET /v1/responses/resp_1?stream=true"], "read"),
        ("openai/v2", ["POST /v1/responses/resp_1/cancel"], "read"),
        ("openai/v2", ["DELETE /v1/responses/resp_1"], None),
        ("bedrock/v2", ["POST /model/anthropic.m/invoke-with-response-stream", BEDROCK_REQUEST], "read"),
        ("bedrock/v2", ["POST /model/anthropic.m/invoke", BEDROCK_REQUEST | build_model_request(IMAGE)], None),
        ("bedrock/v2", ["POST /model/amazon.m/invoke", build_model_request()], None),
        ("github-read", [f"GET {GITHUB_REPO}/compare/main...agent/fix"], "read"),
        ("github-read", [f"GET {GITHUB_REPO}/compare/main...other:fork:main"], None),
        ("github-read", [f"GET {GITHUB_REPO}/compare/main...other%3Amain"], None),
        ("github-read", [f"GET {GITHUB_REPO}/branches/main"], "read"),
        ("github-read", [f"GET {GITHUB_REPO}/branches/release/1/protection/restrictions"], None),
        ("github-pull-requests", [f"POST {GITHUB_REPO}/pulls", {"head": "Acme:fix"}], "disclose"),
        ("github-pull-requests", [f"POST {GITHUB_REPO}/pulls", {"head": "other:main"}], None),
        ("github-pull-requests", [f"POST {GITHUB_REPO}/pulls?head=other:main", {}], None),
        ("github-pull-requests", [f"POST {GITHUB_REPO}/pulls", {"head": "fix", "head_repo": "other/fork"}], None),
        ("gitlab-read", [f"GET {GITLAB_PROJECT}/merge_requests/1/merge_ref"], None),
        ("gitlab-read", [f"GET {GITLAB_PROJECT}/issues?sudo=root"], None),
        ("gitlab-read", [f"GET {GITLAB_PROJECT}/issues", b"", {"sudo": "root"}], None),
        ("gitlab-read", [f"GET {GITLAB_PROJECT}/repository/compare?from=a&to=b&from_project_id=7"], None),
        ("gitlab-merge-requests", [f"POST {GITLAB_PROJECT}/issues/1/notes", b"body=a", FORM | {"sudo": "root"}], None),
        ("python/v2", ["GET /whl/cpu/torch/"], "read"),
        ("python/v2", ["GET /packages/ab/cd/pytz-2013b.tar.bz2"], "read"),
        ("python/v2", ["GET /api/v4/projects/7/packages/pypi/simple/widget"], "read"),
        ("python/v2", ["GET /api/v4/projects/7/packages/pypi/files/0a1b/widget-1.0.tar.gz"], "read"),
        ("python/v2", ["GET /api/packages/acme/pypi/files/widget/1.0/widget-1.0-py3-none-any.whl"], "read"),
        ("python/v2", ["GET /artifactory/api/pypi/remote/simple/widget/"], "read"),
        ("python/v2", ["GET /root/pypi/+f/0a1/b2c/widget-1.0.zip"], "read"),
        ("npm/v2", ["GET /api/v4/projects/7/packages/npm/@acme/widget/-/@acme/widget-1.0.0.tgz"], "read"),
        ("cargo", ["GET /api/packages/acme/cargo/api/v1/crates/widget/1.0.0/download"], "read"),
        ("go", ["GET /api/v4/projects/7/packages/go/ex.test/a/@v/list"], "read"),
        ("apt", ["GET /api/packages/acme/debian/pool/stable/main/widget_1.0_amd64.deb"], "read"),
        ("apt", ["GET /debian/dists/stable/main/binary-amd64/by-hash/SHA256/0a1b"], "read"),
        *(("gemini/v2", [f"POST /{version}/models/m:generateContent", {}], "read") for version in ("v1", "v1beta")),
        ("npm/v2", ["GET /pnpm/10.1.0"], "read"),
        ("npm/v2", ["GET /@yarnpkg/cli-dist/4.5.0"], "read"),
        ("npm/v2", ["GET /@yarnpkg%2fcli-dist/4.5.0"], "read"),
        ("npm/v2", ["GET /download/@acme/widget/1.0.0/0a1b"], "read"),
        ("npm/v2", ["GET /-/whoami"], None),
        ("npm/v2", ["GET /-/npm/v1/tokens"], None),
        ("github-read", [f"GET {GITHUB_REPO}"], "read"),
        ("github-read", [f"GET {GITHUB_REPO}/contents/a/b.py?ref=main"], "read"),
        ("github-read", [f"GET {GITHUB_REPO}/secret-scanning/alerts"], None),
        ("github-read", ["GET /repos/acme/other/issues"], None),
        ("github-read", [f"POST {GITHUB_REPO}/pulls", {}], None),
        ("github-pull-requests", [f"POST {GITHUB_REPO}/pulls", {}], "disclose"),
        ("github-pull-requests", [f"POST {GITHUB_REPO}/issues/1/comments", {}], "disclose"),
        ("github-pull-requests", [f"PATCH {GITHUB_REPO}/pulls/1", {"title": "a"}], "disclose"),
        ("github-pull-requests", [f"PATCH {GITHUB_REPO}/pulls/1", {"state": "closed"}], None),
        ("github-pull-requests", [f"PATCH {GITHUB_REPO}/pulls/1?base=main", {}], None),
        ("github-pull-requests", [f"PUT {GITHUB_REPO}/pulls/1/merge", {}], None),
        ("github-pull-requests", [f"POST {GITHUB_REPO}/pulls/1/reviews", {"event": "APPROVE"}], None),
        ("gitlab-read", [f"GET {GITLAB_PROJECT}/repository/files/a%2Fb.py/raw"], "read"),
        ("gitlab-read", [f"GET {GITLAB_PROJECT}/variables"], None),
        ("gitlab-read", [f"GET {GITLAB_PROJECT}/pipelines/1/variables"], None),
        ("gitlab-merge-requests", [f"POST {GITLAB_PROJECT}/merge_requests/1/notes", {"body": "See a/b"}], "disclose"),
        ("gitlab-merge-requests", [f"POST {GITLAB_PROJECT}/merge_requests/1/notes", {"body": "Done\n/merge"}], None),
        ("gitlab-merge-requests", [f"POST {GITLAB_PROJECT}/merge_requests/1/notes?body=/merge", {}], None),
        ("gitlab-merge-requests", [f"PUT {GITLAB_PROJECT}/merge_requests/1/merge", {}], None),
        ("slack-read", ["GET /api/conversations.history?channel=C0001"], "read"),
        ("slack-read", ["POST /api/conversations.history", b"channel=C0001", FORM], "read"),
        ("slack-read", ["POST /api/conversations.history?channel=C0001", b"channel=C0002", FORM], None),
        ("slack-read", ["GET /api/conversations.history?channel=C0001&token=mine"], None),
        ("slack-read", ["GET /api/chat.postMessage?channel=C0001"], None),
        ("slack-post", ["POST /api/chat.postMessage", MESSAGE_WITHOUT_UNFURLING], "disclose"),
        ("slack-post", ["POST /api/chat.postMessage", {**MESSAGE_WITHOUT_UNFURLING, "channel": "C0002"}], None),
        ("slack-post", ["POST /api/chat.postMessage", {**MESSAGE_WITHOUT_UNFURLING, "unfurl_links": True}], None),
        (
            "slack-post",
            ["POST /api/chat.postMessage", b"channel=C0001&unfurl_links=0&unfurl_media=0", FORM],
            "disclose",
        ),
        ("gitlab-merge-requests", [f"POST {GITLAB_PROJECT}/issues/1/notes", b"body=a", FORM], "disclose"),
        ("gitlab-merge-requests", [f"POST {GITLAB_PROJECT}/issues/1/notes", b"body=a&sudo=root", FORM], None),
        ("kubernetes-read", ["GET /apis/apps/v1/deployments"], "read"),
        ("kubernetes-read", ["GET /api/v1/secrets"], None),
        ("kubernetes-read", ["GET /api/v1/nodes/a/proxy/pods"], None),
        ("python", ["GET /simple/click/"], "read"),
        ("python", ["GET /packages/ab/cd/click-8.0-py3-none-any.whl.metadata"], "read"),
        ("python", ["POST /legacy/"], None),
        ("npm", ["GET /@types%2fnode"], "read"),
        ("npm", ["GET /@types/node/-/node-1.0.0.tgz"], "read"),
        ("npm", ["GET /-/npm/v1/tokens"], None),
        ("npm", ["PUT /left-pad"], None),
        ("cargo", ["GET /se/rd/serde"], "read"),
        ("cargo", ["GET /api/v1/crates/serde/1.0.0/download"], "read"),
        ("cargo", ["PUT /api/v1/crates/new"], None),
        ("go", ["GET /ex.test/a/@v/v1.0.0.zip"], "read"),
        ("go", ["GET /sumdb/sum.test/lookup/ex.test/a@v1.0.0"], "read"),
        ("apt", ["GET /debian/pool/main/g/gcc/g%2b%2b_12_amd64.deb"], "read"),
        ("apt", ["GET /debian/./InRelease"], "read"),
        ("apt", ["GET /admin"], None),
    ],
)
def test_preset_request_has_expected_class(name, request_, class_):
    assert decide_request(compile_http_policy(build_entry(name)), *request_).class_ == class_


def test_go_preset_denies_unlisted_module():
    policy = compile_http_policy(build_entry("go", modules=["ex.test/Acme"]))
    for module, effect in (("ex.test/!acme", "allow"), ("ex.test/!acme/b", "allow"), ("elsewhere.test/data", "deny")):
        assert {
            decide_request(policy, f"GET {path}").effect for path in (f"/{module}/@v/list", f"/lookup/{module}@v1")
        } == {effect}


def test_approve_holds_a_presets_writes_and_not_its_reads():
    policy = compile_http_policy({**build_entry("github-pull-requests"), "effect": "approve"})
    assert [decide_request(policy, f"{method} {GITHUB_REPO}/pulls").effect for method in ("GET", "POST")] == [
        "allow",
        "approve",
    ]
