"""An HTTP rule and its typed matchers."""

from typing import Annotated, Any, Literal

from msgspec import Meta, field

from outgate.model.base import Model, Name, doc
from outgate.model.inbound import HeaderName
from outgate.model.prices import ModelApi
from outgate.model.rule import GitSpec, RuleSpec

KubernetesVerb = Literal["get", "list", "watch", "create", "update", "patch", "delete", "deletecollection", "*"]


class GraphqlSpec(Model, frozen=True):
    queries: Annotated[tuple[str, ...], doc("Root fields of queries. * stands for any text.")] = ()
    mutations: Annotated[tuple[str, ...], doc("Root fields of mutations.")] = ()
    subscriptions: Annotated[tuple[str, ...], doc("Root fields of subscriptions.")] = ()
    fields: Annotated[
        tuple[str, ...] | None,
        doc("Every leaf field that may be selected, as in repository.issue.title or repository.issue.*. Default: any."),
    ] = None


class McpSpec(Model, frozen=True):
    tools: Annotated[tuple[str, ...], doc("Tools that may be called. * stands for any text.")] = ()
    resources: Annotated[tuple[str, ...], doc("Resource URIs, such as file:///docs/**, or * for all.")] = ()
    prompts: Annotated[tuple[str, ...], doc("Prompts that may be fetched.")] = ()


class GrpcSpec(Model, frozen=True):
    services: Annotated[tuple[str, ...], doc("Full service names, such as acme.billing.v1.Invoices.")]
    methods: Annotated[tuple[str, ...], doc("Methods of those services, such as Get*. Default: all.")] = ("*",)


class ReplicaBounds(Model, frozen=True):
    min: Annotated[int, Meta(ge=0), doc("The fewest replicas that a scale may set.")] = 0
    max: Annotated[Annotated[int, Meta(ge=0)] | None, doc("The most replicas that a scale may set.")] = None


class KubernetesSpec(Model, frozen=True):
    verbs: Annotated[tuple[KubernetesVerb, ...] | None, doc("Default: get, list and watch; all on a deny rule.")] = None
    api_groups: Annotated[tuple[str, ...] | None, doc('API groups; "" is the core group. Default: all.')] = None
    resources: Annotated[
        tuple[str, ...] | None, doc("Such as pods, pods/log or pods/*. Default: every resource, but no subresource.")
    ] = None
    namespaces: Annotated[tuple[str, ...] | None, doc("Default: every namespace, and cluster scope.")] = None
    names: Annotated[tuple[str, ...] | None, doc("Names of objects. Default: all.")] = None
    operations: Annotated[
        tuple[Literal["restart", "scale", "rollback", "evict", "cordon"], ...] | None,
        doc("Exactly these changes, instead of verbs. cordon includes uncordon."),
    ] = None
    replicas: Annotated[ReplicaBounds | None, doc("Bounds on the operation scale.")] = None


class UpstreamCA(Model, frozen=True):
    pem: Annotated[str | None, doc("One or more certificates in PEM form.")] = None
    config_map: Annotated[str | None, doc("A ConfigMap in this namespace that has the key ca.crt.")] = None


class IssuedTokens(Model, frozen=True):
    hosts: Annotated[tuple[str, ...], Meta(min_length=1), doc("The hosts at which a placeholder stands for its token.")]
    fields: Annotated[
        tuple[str, ...],
        doc("JSONPaths of the tokens. Default: token, access_token and refresh_token. AWS keys need none."),
    ] = ("$.token", "$.access_token", "$.refresh_token")


class HttpRule(
    RuleSpec,
    frozen=True,
    kw_only=True,
    rename={
        "upstream_ca": "upstreamCA",
        "issued_tokens": "issuedTokens",
        "keep_tools": "keepTools",
        "vouches_always": "vouchesAlways",
    },
):
    preset: Annotated[str | None, doc("A set of rules for a well-known service, such as anthropic or github-read.")] = (
        None
    )
    with_: Annotated[dict[str, Any] | None, doc("The preset's parameters.")] = field(default=None, name="with")
    methods: Annotated[tuple[str, ...] | None, doc("Default: GET and HEAD; all on a deny rule.")] = None
    paths: Annotated[
        tuple[str, ...] | None, doc("* is within one segment, ** across segments. Default: every path.")
    ] = None
    credential: Annotated[
        Name | tuple[Name, ...] | None, doc("The credential to add instead of the agent's own, or a list of them.")
    ] = None
    issued_tokens: Annotated[
        IssuedTokens | None, doc("Keep the tokens in the response, and give the agent placeholders.")
    ] = None
    keep_tools: Annotated[
        tuple[str, ...] | None,
        doc("Remove each entry of a JSON body's tools whose type is not one of these. * is any text."),
    ] = None
    meter: Annotated[ModelApi | None, doc("Count the tokens and cost of each request, as a call to this API.")] = None
    hint: Annotated[
        str, Meta(max_length=512), doc("Added to the refusal of a request that comes closest to this rule.")
    ] = ""
    upstream_ca: Annotated[UpstreamCA | None, doc("Trust these CAs instead of the public ones.")] = None
    principal_header: Annotated[
        HeaderName | None, doc("A header that the sidecar sets to the task's principal, and that the agent cannot set.")
    ] = field(default=None, name="principalHeader")
    upgrade: Annotated[bool, doc("Permit WebSocket connections.")] = False
    deferred: Annotated[bool, doc("Answer a held request with 202, and send it once approved.")] = False
    when: Annotated[str | None, doc("A CEL condition that must be true for the rule to match.")] = None
    schema: Annotated[dict[str, Any] | None, doc("A JSON Schema that the body must meet.")] = None
    guard: Annotated[
        tuple[str, ...], doc("Arguments that must be vouched for: $.to, /orders/{id}, or $.sum as amount.")
    ] = ()
    vouches: Annotated[
        tuple[str, ...], doc("JSONPaths of response fields that satisfy a guard. Each may end with: as KIND.")
    ] = ()
    vouches_always: Annotated[
        bool, doc("Vouch even if the request's arguments are not vouched for, as a staff directory can.")
    ] = False
    owner: Annotated[
        str | None, doc("JSONPath of the id of the person whose sensitive record this is. It goes only to them.")
    ] = None
    redact: Annotated[tuple[str, ...], doc("JSONPaths of response fields that the agent never sees.")] = ()
    wrap: Annotated[bool, doc("Enclose a text or MCP result in delimiters that name its source.")] = False
    git: Annotated[GitSpec | None, doc("Match git's smart HTTP by repository and ref.")] = None
    graphql: Annotated[GraphqlSpec | None, doc("Match GraphQL by operation type and root field.")] = None
    mcp: Annotated[McpSpec | None, doc("Match MCP by tool, resource and prompt.")] = None
    grpc: Annotated[GrpcSpec | None, doc("Match gRPC by service and method.")] = None
    kubernetes: Annotated[KubernetesSpec | None, doc("Match the Kubernetes API by verb and resource.")] = None
