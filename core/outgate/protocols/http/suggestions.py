"""Accumulates the recorded requests to one host, and suggests the narrowest rules that permit them."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import cast

from outgate.action import Destination
from outgate.authoring.path_patterns import generalize_path, merge_sibling_patterns
from outgate.authoring.reconstruction import MissingData, RecordedAction
from outgate.git.parts import GitOperation, GitPart, normalize_repo_name
from outgate.protocols.authoring import HostUsage, SuggestedRule
from outgate.protocols.http.action import HttpAction
from outgate.protocols.http.git_requests import parse_request_parts
from outgate.protocols.http.kubernetes_suggestions import KubernetesUsage, is_kubernetes_request
from outgate.protocols.http.matchers.jsonrpc import McpMessage, read_messages
from outgate.protocols.http.preset_detection import RawRule, detect_presets, format_host_pattern
from outgate.reasons import ActionRefusedError

UPGRADE = "WebSocket"


@dataclass
class PushUsage:
    refs: set[str] = field(default_factory=set)
    destructive_refs: set[str] = field(default_factory=set)
    options: set[str] = field(default_factory=set)


@dataclass
class HttpHostUsage(HostUsage):
    """`requests` has the paths of each method, or of `UPGRADE`. `mcp` has each endpoint's names, by kind."""

    requests: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    fetched: set[str] = field(default_factory=set)
    pushed: dict[str, PushUsage] = field(default_factory=lambda: defaultdict(PushUsage))
    mcp: dict[str, dict[str, set[str]]] = field(default_factory=lambda: defaultdict(lambda: defaultdict(set)))
    kubernetes: KubernetesUsage = field(default_factory=KubernetesUsage)
    # Whether a host is an API server is known only once all of its requests have been seen.
    possible_api_requests: list[RecordedAction] = field(default_factory=list)

    def add_action(self, recorded: RecordedAction) -> None:
        assert isinstance(recorded.action, HttpAction)
        if re.match(r"/(?:apis?|version|openapi)(?:[/?]|\Z)", recorded.action.target):
            self.possible_api_requests.append(recorded)
        else:
            _add_request(self, recorded.action, recorded)

    def _classify_api_requests(self, omitted: dict[str, str]) -> None:
        requests = [(cast(HttpAction, recorded.action), recorded) for recorded in self.possible_api_requests]
        is_api_server = any(is_kubernetes_request(action) for action, _ in requests)
        for action, recorded in requests:
            try:
                if not (is_api_server and self.kubernetes.add_request(action)):
                    _add_request(self, action, recorded)
            except (ValueError, ActionRefusedError) as error:
                omitted[action.format_summary()] = str(error)

    def suggest_rules(self, destination: Destination, omitted: dict[str, str]) -> Iterator[SuggestedRule]:
        hosts = [format_host_pattern(destination)]
        self._classify_api_requests(omitted)
        for rule in self.kubernetes.generate_rules():
            yield SuggestedRule("http", {"name": rule["name"], "hosts": hosts} | rule)
        if self.fetched:
            yield SuggestedRule(
                "http", {"name": "fetch", "hosts": hosts, "git": {"repos": sorted(self.fetched), "fetch": True}}
            )
        for repo, pushes in sorted(self.pushed.items()):
            if not (pushes.refs or pushes.destructive_refs):
                omitted[f"a push to {destination}/{repo}"] = "it updated no ref that a rule can name"
            yield from _suggest_push_rules(hosts, repo, pushes)
        for path, names in sorted(self.mcp.items()):
            yield from _suggest_mcp_rule(destination, path, names, omitted)
        yield from _suggest_request_rules(destination, self, omitted)


def _add_request(host: HttpHostUsage, action: HttpAction, recorded: RecordedAction) -> None:
    path = action.target.partition("?")[0]
    if not re.fullmatch("[A-Z-]{1,20}", action.method):
        raise ValueError("no rule can name its method")
    if MissingData.NAME in recorded.missing_data:
        raise ValueError(MissingData.NAME)
    if MissingData.BODY in recorded.missing_data and path.endswith("/git-receive-pack"):
        raise ValueError("the refs that it pushed were not kept")
    if MissingData.BODY in recorded.missing_data and recorded.is_jsonrpc:
        raise ValueError("it is JSON-RPC, and what it called was not kept")
    if parts := [part for part in parse_request_parts(action, path) if part.operation is not GitOperation.DUMB]:
        for part in parts:
            _add_git_operation(host, part)
    elif MissingData.ARGUMENTS in recorded.missing_data:
        for message in read_messages(action):
            _add_mcp_call(host.mcp[path], message)
    else:
        host.requests[UPGRADE if action.upgrade else action.method].add(path)


def _add_git_operation(host: HttpHostUsage, part: GitPart) -> None:
    if normalize_repo_name(part.repo) != part.repo:
        raise ValueError("a rule would normalize its repository's name to a different one")
    if part.operation in (GitOperation.LIST, GitOperation.FETCH):
        host.fetched.add(part.repo)
        return
    pushes = host.pushed[part.repo]
    if update := part.update:
        if re.search(r"[\s{}]", update.ref):
            raise ValueError("no rule can name its ref")
        moves_tag = update.ref.startswith("refs/tags/") and not update.creates
        (pushes.destructive_refs if update.deletes or moves_tag else pushes.refs).add(update.ref)
    elif part.operation is GitOperation.OPTION:
        pushes.options.add(_require_literal(part.option, "push option"))


def _add_mcp_call(names: dict[str, set[str]], message: McpMessage) -> None:
    if message.kind == "unknown":
        raise ValueError("no mcp rule permits its JSON-RPC method")
    if message.kind != "session":
        names[f"{message.kind}s"].add(_require_literal(message.name, message.kind))


def _require_literal(name: str, subject: str) -> str:
    if "*" in name or "%2a" in name.lower():
        raise ValueError(f"its {subject} holds a *, which a rule would take for a wildcard")
    return name


def _suggest_push_rules(hosts: list[str], repo: str, pushes: PushUsage) -> Iterator[SuggestedRule]:
    for name, refs, class_ in (("push", pushes.refs, "write"), ("delete-refs", pushes.destructive_refs, "destructive")):
        if refs:
            tags = any(ref.startswith("refs/tags/") for ref in refs)
            options = {"delete": class_ == "destructive", "tags": tags, "pushOptions": sorted(pushes.options)}
            git = {"repos": [repo], "push": sorted(refs)} | {key: value for key, value in options.items() if value}
            note = "These are exactly the refs that were pushed. For new branches, write refs/heads/PREFIX/**."
            yield SuggestedRule("http", {"name": name, "hosts": hosts, "git": git, "class": class_}, [note])


def _suggest_mcp_rule(
    destination: Destination, path: str, names: dict[str, set[str]], omitted: dict[str, str]
) -> Iterator[SuggestedRule]:
    try:
        if not any(names.values()):
            raise ValueError("it used no tool, prompt or resource that a rule can name")
        rule: RawRule = {
            "name": "mcp",
            "hosts": [format_host_pattern(destination)],
            "paths": [generalize_path(path, replace_ids=False)],
        }
    except ValueError as error:
        omitted[f"MCP at {destination}{path}"] = str(error)
        return
    rule["mcp"] = {kind: sorted(kind_names) for kind, kind_names in sorted(names.items()) if kind_names}
    if "tools" in rule["mcp"]:
        yield SuggestedRule(
            "http", rule | {"class": "write"}, ["Arguments were not kept. Limit them with when or guard."]
        )
    else:
        yield SuggestedRule("http", rule)


def _suggest_request_rules(
    destination: Destination, host: HttpHostUsage, omitted: dict[str, str]
) -> Iterator[SuggestedRule]:
    requests = {(method, path) for method, paths in host.requests.items() for path in paths}
    # An mcp rule permits its endpoint's stream and close. A plain rule there would permit every tool.
    for method, path in [request for request in requests if request[1] in host.mcp]:
        requests.remove((method, path))
        if method not in ("GET", "DELETE"):
            omitted[f"{method} {destination}{path}"] = "it went to an MCP endpoint, and what it called was not kept"
    for entry, covered in detect_presets(destination, requests):
        requests -= covered
        method, path = min(covered)
        note = f"The preset stands for {len(covered)} seen, such as {method} {path}, and permits more than those."
        yield SuggestedRule("http", {"name": entry["preset"], **entry}, [note])

    paths_by_method: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for method, path in sorted(requests):
        try:
            pattern = generalize_path(path)
            paths_by_method["read" if method in ("GET", "HEAD") else method][pattern].append(path)
        except ValueError as error:
            omitted[f"{method} {destination}{path}"] = str(error)
    for method, by_pattern in sorted(paths_by_method.items(), key=lambda pair: (pair[0] != "read", pair[0])):
        yield _suggest_method_rule(destination, method, by_pattern)


def _suggest_method_rule(destination: Destination, method: str, by_pattern: dict[str, list[str]]) -> SuggestedRule:
    """Return the rule for one method, so that no path gains a method. Sibling paths are merged only for reads."""
    examples: dict[str, list[str]] = defaultdict(list)
    for pattern, merged_pattern in (
        merge_sibling_patterns(by_pattern) if method == "read" else {key: key for key in by_pattern}
    ).items():
        examples[merged_pattern] += by_pattern[pattern]
    rule: RawRule = {"name": method, "hosts": [format_host_pattern(destination)]}
    if method != "read":
        rule |= {"upgrade": True} if method == UPGRADE else {"methods": [method]}
        rule["class"] = "destructive" if method == "DELETE" else "write"
    rule["paths"] = sorted(examples)
    notes = [
        f"Generalised {pattern} from {len(paths)} seen, such as {paths[0]}"
        for pattern, paths in sorted(examples.items())
        if "*" in pattern
    ]
    if any(pattern.rstrip("/").endswith("/graphql") for pattern in examples):
        notes.append("This permits every GraphQL operation, since bodies are not kept. Narrow it with graphql.")
    return SuggestedRule("http", rule, notes)
