"""Presets: named sets of ordinary HTTP rules for a well-known service.

A released version of a preset never permits more, and a name with no version always means v1. So an upgrade of
Outgate cannot widen a policy: a version changes only to close a hole, and the author must ask for a new one.

Reference: Presets / Versions

An entry's first rule has its `name`, and the others add a suffix, as in `github-comment`. They form one group.
The entry's `labels`, `accepts` and `redact` are added to each rule's own. Its `credential`, `upstreamCA`, `networks`,
`trusted`, `hold`, `limit`, `store`, `approvalGrant` and `hint` apply to each rule. Every built-in HTTP preset but
`kubernetes-read` takes `with.basePath`.

| Version | Also permits |
|---|---|
| `anthropic/v2` | The browser toolset, and tool search without a date. The agent runs the first itself |
| `openai/v2` | Polling and cancelling a background response |
| `gemini/v2` | The API at `/v1`, which Google's SDK calls by default, beside `/v1beta` |
| `bedrock/v2` | InvokeModel with Anthropic's request format |
| `github-read/v2` | The GraphQL of `gh issue view`, `pr view` and `pr checks` |
| `github-pull-requests/v2` | That, and the GraphQL of `gh pr create`, `pr comment` and `issue comment` |
| `kubernetes-read/v2` | `kubectl get all`, `auth can-i`, `rollout history` and status |
| `python/v2` | Indexes below `/whl`, as PyTorch's are, and more archive formats |
| `npm/v2` | `/NAME/VERSION` and signing keys for corepack, dist-tags, and GitHub Packages' downloads |
| `go/v2` | If `hosts` has `proxy.golang.org`, the storage bucket that it redirects to. That gets no credential |
"""

from collections.abc import Sequence

from msgspec.structs import fields, replace

from outgate.model.base import MAX_NAME_LENGTH, Class, Effect
from outgate.model.http import HttpRule
from outgate.policy.findings import FindingCollector, PolicyError
from outgate.policy.validation import convert_to_model, suggest_correction
from outgate.presets import git_hosting, github_graphql, models, packages, services
from outgate.presets.base import Preset
from outgate.presets.shared import SHARED_PRESET_HINT, SharedPreset, validate_shared_hosts

PRESETS: dict[str, type[Preset]] = {
    "anthropic/v1": models.Anthropic,
    "anthropic/v2": models.AnthropicV2,
    "openai/v1": models.OpenAI,
    "openai/v2": models.OpenAIV2,
    "gemini/v1": models.Gemini,
    "gemini/v2": models.GeminiV2,
    "bedrock/v1": models.Bedrock,
    "bedrock/v2": models.BedrockV2,
    "github-read/v1": git_hosting.GithubRead,
    "github-pull-requests/v1": git_hosting.GithubPullRequests,
    "github-read/v2": github_graphql.GithubReadV2,
    "github-pull-requests/v2": github_graphql.GithubPullRequestsV2,
    "gitlab-read/v1": git_hosting.GitlabRead,
    "gitlab-merge-requests/v1": git_hosting.GitlabMergeRequests,
    "slack-read/v1": services.SlackRead,
    "slack-post/v1": services.SlackPost,
    "kubernetes-read/v1": services.KubernetesRead,
    "kubernetes-read/v2": services.KubernetesReadV2,
    "python/v1": packages.Python,
    "python/v2": packages.PythonV2,
    "npm/v1": packages.Npm,
    "npm/v2": packages.NpmV2,
    "cargo/v1": packages.Cargo,
    "go/v1": packages.Go,
    "go/v2": packages.GoV2,
    "apt/v1": packages.Apt,
}
MAX_ENTRY_NAME_LENGTH = 48
"""Limit: Characters in the `name` of an entry with a preset. Beyond it, the policy is invalid."""
MAX_RULE_SUFFIX_LENGTH = MAX_NAME_LENGTH - MAX_ENTRY_NAME_LENGTH - 1
"""Limit: Characters in the name of a rule of a `ClusterAgentPreset`. Beyond it, the preset is invalid."""

# Each rule of the preset inherits these fields from the policy's entry.
_HOST_FIELDS = ("credential", "upstream_ca", "networks")
_INHERITED_FIELDS = (*_HOST_FIELDS, "trusted", "hold", "limit", "store", "approval_grant")
# These are added to what each rule of the preset has.
_APPENDED_FIELDS = ("labels", "accepts", "redact")
_ENTRY_FIELDS = ("name", "preset", "with_", "hosts", "effect", "group", "guard", "when", "hint")


def expand_preset(entry: HttpRule, report: FindingCollector, shared: SharedPreset | None = None) -> list[HttpRule]:
    """Return the rules that an entry with `preset` expands to, or an empty list if it is invalid.

    `shared` is the `ClusterAgentPreset` of that name, if there is one.
    """
    finding_count = len(report.findings)
    try:
        rules, hosts = _load_shared_rules(entry, shared, report) if shared else _load_built_in_rules(entry, report)
    except PolicyError as error:
        report.findings += error.findings
    if len(report.findings) > finding_count:
        return []
    permitting_rules = [rule for rule in rules if rule.effect is not Effect.DENY]
    approval_rules = [rule for rule in permitting_rules if rule.class_ not in (None, Class.READ)] or permitting_rules
    return [
        replace(
            _inherit_fields(_restrict_rule(rule, entry) if rule in approval_rules else rule, entry),
            name=f"{entry.name}-{rule.name}" if index else entry.name,
            group=entry.group or (entry.name if len(rules) > 1 else None),
            hint=entry.hint or rule.hint,
            hosts=rule.hosts or entry.hosts or hosts,
        )
        for index, rule in enumerate(rules)
    ]


def _load_built_in_rules(entry: HttpRule, report: FindingCollector) -> tuple[Sequence[HttpRule], tuple[str, ...]]:
    """Return the preset's rules and default hosts. Raise `PolicyError`."""
    name = entry.preset or ""
    preset_class = PRESETS.get(name if "/" in name else f"{name}/v1")
    if preset_class is None:
        preset_names = PRESETS if "/" in name else [versioned_name.partition("/")[0] for versioned_name in PRESETS]
        report.for_field("preset").add_error(
            f'"{name}" is not a preset; {suggest_correction(name, preset_names)} {SHARED_PRESET_HINT}'
        )
        return (), ()
    _validate_entry(entry, report, has_hosts=bool(preset_class.hosts))
    preset = convert_to_model(entry.with_ or {}, preset_class, report.for_field("with"))
    raw_rules = (*preset.generate_rules(), *preset.generate_redirect_rules(entry.hosts))
    hint = _build_hint(name, preset_class)
    return [convert_to_model(raw | {"hint": hint}, HttpRule) for raw in raw_rules], preset_class.hosts


def _load_shared_rules(
    entry: HttpRule, shared: SharedPreset, report: FindingCollector
) -> tuple[Sequence[HttpRule], tuple[str, ...]]:
    """Return the preset's rules and hosts. Raise `PolicyError`."""
    if not shared.spec.http:
        report.for_field("preset").add_error(f'the preset "{shared.name}" has no HTTP rules; use it under ssh')
    spec = shared.substitute_arguments(entry.with_, report.for_field("with"))
    _validate_entry(entry, report, has_hosts=bool(spec.hosts) or all(rule.hosts for rule in spec.http))
    validate_shared_hosts(entry, spec, report)
    return spec.http, spec.hosts


def _inherit_fields(rule: HttpRule, entry: HttpRule) -> HttpRule:
    """What `rule` sets itself is kept, so that an entry cannot remove a preset's labels or limit."""
    if rule.effect is Effect.DENY:
        return rule
    return replace(
        rule,
        **{
            field: getattr(rule, field) or getattr(entry, field)
            for field in _INHERITED_FIELDS
            if not (rule.hosts and field in _HOST_FIELDS)
        },
        **{field: (*getattr(rule, field), *getattr(entry, field)) for field in _APPENDED_FIELDS},
    )


def _build_hint(name: str, preset_class: type[Preset]) -> str:
    base_name = name.partition("/")[0]
    sentences = [preset_class.hint]
    if (latest := PRESETS.get(f"{base_name}/v2", preset_class)) is not preset_class:
        sentences.append(f"preset: {base_name}/v2 also permits {latest.additions}.")
    return " ".join([*filter(None, sentences), "Anything else needs a rule of its own."])


def _restrict_rule(rule: HttpRule, entry: HttpRule) -> HttpRule:
    """Add the entry's `effect`, `guard` and `when` to the rule's own, so that none can widen it."""
    when = f"({rule.when}) && ({entry.when}\n)" if rule.when and entry.when else rule.when or entry.when
    return replace(
        rule,
        guard=(*rule.guard, *entry.guard),
        when=when,
        effect=entry.effect if rule.effect is Effect.ALLOW else rule.effect,
    )


def _validate_entry(entry: HttpRule, report: FindingCollector, *, has_hosts: bool) -> None:
    for field in fields(HttpRule):
        if (
            field.name not in (*_INHERITED_FIELDS, *_APPENDED_FIELDS, *_ENTRY_FIELDS)
            and getattr(entry, field.name) != field.default
        ):
            report.for_field(field.encode_name).add_error(
                f'the preset "{entry.preset}" decides this; remove it, or edit what `outgate check --expand` prints'
            )
    if entry.effect is Effect.DENY:
        report.for_field("effect").add_error("a preset only permits; write the deny as a rule of its own")
    if not entry.hosts and not has_hosts:
        report.for_field("hosts").add_error(
            f'the preset "{entry.preset}" has no default host; list those of the service or mirror'
        )
    if len(entry.name) > MAX_ENTRY_NAME_LENGTH:
        report.for_field("name").add_error(
            f'"{entry.name}" is too long for a preset; use at most {MAX_ENTRY_NAME_LENGTH} characters'
        )
