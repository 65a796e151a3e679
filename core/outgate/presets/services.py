"""Slack's Web API and the Kubernetes API.

Reference: Presets / Slack and Kubernetes presets

`slack-read` permits the history, threads and details of its `channels`, and `slack-post` permits `chat.postMessage` to
them, as `disclose`. A `token` in the body is removed, and one in the query is refused. Slack fetches the links and
images in a message, so `slack-post` takes only text, with `unfurl_links` and `unfurl_media` false, unless `allowRemote`
is set.

`kubernetes-read` permits `get`, `list` and `watch` at `kubernetes.default.svc`, and takes `namespaces` and `resources`.
In-cluster clients dial the Service's address, so list that under `hosts` for them. Inline variables that look like
secrets are redacted.
"""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Annotated

from msgspec import Meta

from outgate.model.base import constrain_format
from outgate.presets.base import BasePath, BasePathPreset, Preset, RawMapping, build_closed_schema
from outgate.protocols.http.matchers.kubernetes_resources import INLINE_SECRET_PATHS

ChannelId = Annotated[str, constrain_format(r"^[CDG][A-Z0-9]{4,}$", 32, "a channel's id, as in C0123456789")]

# Slack takes a token as a parameter too, which would let the agent act in a workspace of its choice.
_NO_TOKEN = "!has(query.token) && !has(body.token)"
_WORKLOADS = (
    "pods pods/log services endpoints endpointslices events namespaces nodes persistentvolumeclaims resourcequotas "
    "limitranges deployments replicasets statefulsets daemonsets jobs cronjobs ingresses networkpolicies "
    "horizontalpodautoscalers poddisruptionbudgets"
)


class _Slack(BasePathPreset, frozen=True, kw_only=True):
    hint = "In the preset's with, channels lists the channels. On slack-post, allowRemote permits links that unfurl."
    hosts = ("slack.com", "www.slack.com")

    channels: Annotated[tuple[ChannelId, ...], Meta(min_length=1)]
    base_path: BasePath = "/api"

    def build_read_rule(self, name: str, paths: str, when: str) -> RawMapping:
        return {
            "name": name,
            "methods": ["GET", "POST"],
            "paths": self.prefix_paths(paths),
            "class": "read",
            "when": when,
        }


class SlackRead(_Slack, frozen=True, kw_only=True):
    def generate_rules(self) -> Iterator[RawMapping]:
        channel_ids = list(self.channels)
        when = (
            f"has(query.channel) ? query.channel in {channel_ids} && !has(body.channel) "
            f": has(body.channel) && body.channel in {channel_ids}"
        )
        yield self.build_read_rule(
            "read", "/conversations.history /conversations.replies /conversations.info", f"{_NO_TOKEN} && ({when})"
        )
        yield self.build_read_rule("auth", "/auth.test", _NO_TOKEN)


class SlackPost(_Slack, frozen=True, kw_only=True):
    allow_remote: bool = False

    def generate_rules(self) -> Iterator[RawMapping]:
        channel = {"channel": {"enum": list(self.channels)}}
        unfurl_disabled = {name: {"enum": [False, "false", "0"]} for name in ("unfurl_links", "unfurl_media")}
        text = dict.fromkeys(("text", "thread_ts", "reply_broadcast", "mrkdwn"), True)
        schema = build_closed_schema(
            {**channel, **text, **unfurl_disabled},
            "text to a listed channel, with unfurl_links and unfurl_media set to false",
            required=[*channel, *unfurl_disabled],
        )
        if self.allow_remote:
            schema = {"type": "object", "required": ["channel"], "properties": {**channel, "token": False}}
        yield {
            "name": "post",
            "methods": ["POST"],
            "paths": self.prefix_paths("/chat.postMessage"),
            "class": "disclose",
            "when": "size(query) == 0",
            "schema": schema,
        }
        yield self.build_read_rule("auth", "/auth.test", _NO_TOKEN)


class KubernetesRead(Preset, frozen=True, kw_only=True):
    hint = "The preset permits only reads. Its with lists the namespaces and resources."
    hosts = ("kubernetes.default.svc", "kubernetes.default.svc.cluster.local")

    namespaces: Annotated[tuple[str, ...], Meta(min_length=1)] = ("*",)
    # Secrets and ConfigMaps are excluded.
    resources: Annotated[tuple[str, ...], Meta(min_length=1)] = tuple(_WORKLOADS.split())

    def generate_rules(self) -> Iterator[RawMapping]:
        return self.generate_read_rules(self.resources)

    def generate_read_rules(self, resources: Sequence[str]) -> Iterator[RawMapping]:
        """A log is not JSON, so it needs a rule that does not redact."""

        def build_rule(name: str, names: list[str]) -> RawMapping:
            matcher = {"verbs": ["get", "list", "watch"], "resources": names, "namespaces": self.namespaces}
            return {"name": name, "methods": ["GET"], "kubernetes": matcher}

        log_patterns = [name for name in resources if "/" in name and fnmatchcase("pods/log", name)]
        if names := [name for name in resources if name != "pods/log"]:
            condition = {"when": "kubernetes.subresource != 'log'"} if set(log_patterns) - {"pods/log"} else {}
            yield build_rule("read", names) | {"redact": INLINE_SECRET_PATHS} | condition
        if log_patterns:
            yield build_rule("logs", ["pods/log"])


class KubernetesReadV2(KubernetesRead, frozen=True, kw_only=True):
    """Adds what `get all`, `auth can-i`, `rollout history` and `top` need."""

    additions = "get all, auth can-i, rollout history and status"
    resources: Annotated[tuple[str, ...], Meta(min_length=1)] = (
        *_WORKLOADS.split(),
        "replicationcontrollers",
        "controllerrevisions",
    )

    def generate_rules(self) -> Iterator[RawMapping]:
        names = [name for name in self.resources if "/" not in name]
        subresources = [f"{name}/{suffix}" for name in names for suffix in ("status", "scale")]
        yield from self.generate_read_rules([*self.resources, *subresources])
        if "nodes" in self.resources:
            yield {"name": "nodes", "methods": ["GET"], "kubernetes": {"resources": ["nodes", "nodes/status"]}}
        yield {
            "name": "access",
            "methods": ["POST"],
            "class": "read",
            "kubernetes": {
                "verbs": ["create"],
                "apiGroups": ["authorization.k8s.io", "authentication.k8s.io"],
                "resources": ["selfsubjectaccessreviews", "selfsubjectrulesreviews", "selfsubjectreviews"],
            },
        }
