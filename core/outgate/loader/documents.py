"""Loads policies, ceilings and presets from decoded specs or YAML files, for admission and the commands."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

from outgate.loader.ceilings import CEILING_PREFIX, Ceiling, load_ceiling
from outgate.loader.compiler import compile_policy
from outgate.loader.yaml_parser import YamlDocument, YamlError, parse_yaml
from outgate.model.base import MAX_NAME_LENGTH
from outgate.model.ceiling import CEILING_KIND
from outgate.model.http import HttpRule, UpstreamCA
from outgate.model.postgres import PostgresRule
from outgate.model.preset import PRESET_KIND
from outgate.model.spec import GROUP, KIND, VERSION, Spec
from outgate.policy.findings import Finding, FindingCollector, PolicyError
from outgate.policy.policy import Policy
from outgate.policy.validation import convert_to_model, suggest_correction
from outgate.protocols.http.rule import is_certificate
from outgate.protocols.registry import PROTOCOLS

if TYPE_CHECKING:
    from outgate.presets.shared import SharedPresets

API_VERSION = f"{GROUP}/{VERSION}"
CA_KEY = "ca.crt"

_TOP_LEVEL_FIELDS = ("apiVersion", "kind", "metadata", "spec", "status")
# A pod names its policy in a label, whose value has at most 63 characters.
_NAME = re.compile(rf"(?=.{{1,{MAX_NAME_LENGTH}}}\Z)[a-z0-9]([a-z0-9.-]*[a-z0-9])?")


def load_spec(raw: object, presets: SharedPresets | None = None) -> Policy:
    """Validate and compile a decoded `spec`. `Policy.spec` has its presets expanded. Raise `PolicyError`."""
    spec, report = convert_to_model(raw, Spec), FindingCollector()
    for field in (*PROTOCOLS, "flows"):
        for index, item in enumerate(getattr(spec, field)):
            if item.name.startswith(CEILING_PREFIX):
                report.for_field(field, index, "name").add_error(
                    f'names that start with "{CEILING_PREFIX}" are a ceiling\'s; choose another'
                )
    if report.findings:
        raise PolicyError(report.findings)
    return compile_policy(spec, presets)


def resolve_cas(spec: Spec, lookup: Callable[[str], Mapping[str, str] | None]) -> Spec:
    """Replace each `upstreamCA.configMap` with `pem`. Raise `PolicyError`.

    `lookup` returns the `data` of the named ConfigMap, or None if it does not exist.
    """
    report = FindingCollector()

    def resolve_ca[Owner: (HttpRule, PostgresRule, Spec)](owner: Owner, report: FindingCollector) -> Owner:
        if owner.upstream_ca is None or (name := owner.upstream_ca.config_map) is None:
            return owner
        data = lookup(name)
        pem = (data or {}).get(CA_KEY)
        if data is None:
            subject = "the policy" if isinstance(owner, Spec) else f'rule "{owner.name}"'
            report.add_error(f'{subject} needs the ConfigMap "{name}", which is missing; add it, with {CA_KEY}')
        elif not isinstance(pem, str) or not is_certificate(pem):
            report.add_error(f'the ConfigMap "{name}" has no certificate under {CA_KEY}; put one there in PEM form')
        return replace(owner, upstream_ca=UpstreamCA(pem=pem))

    spec = resolve_ca(spec, report.for_field("upstreamCA"))
    http = tuple(resolve_ca(rule, report.for_field("http")) for rule in spec.http)
    postgres = tuple(resolve_ca(rule, report.for_field("postgres")) for rule in spec.postgres)
    if report.findings:
        raise PolicyError(report.findings)
    return replace(spec, http=http, postgres=postgres)


class LocatedFinding(NamedTuple):
    line: int
    finding: Finding


NO_POLICY = LocatedFinding(1, Finding((), f"the file holds no policy; add a document with kind: {KIND}"))


@dataclass(frozen=True)
class PolicyDocument:
    """A valid `AgentPolicy` in a file. `other_objects` are the file's objects of other kinds.

    `ceilings` are those that have been applied to `policy`.
    """

    name: str
    namespace: str | None
    policy: Policy
    other_objects: Sequence[Mapping[str, Any]]
    yaml_document: YamlDocument
    ceilings: Sequence[Ceiling] = ()

    def get_config_map(self, name: str) -> Mapping[str, str] | None:
        """Return the `data` of a ConfigMap in the same file. This is a `lookup` for `resolve_cas`."""
        for resource in self.other_objects:
            metadata, data = _as_mapping(resource.get("metadata")), _as_mapping(resource.get("data"))
            same_namespace = self.namespace is None or metadata.get("namespace") in (None, self.namespace)
            if resource.get("kind") == "ConfigMap" and metadata.get("name") == name and same_namespace:
                return data
        return None

    def locate_findings(self, findings: Iterable[Finding]) -> list[LocatedFinding]:
        return _locate_findings(self.yaml_document, findings, "spec")


class PolicyFile(NamedTuple):
    """A file's valid policies, ceilings and presets, the errors of the invalid ones, and its other objects."""

    documents: list[PolicyDocument]
    ceilings: list[Ceiling]
    errors: list[LocatedFinding]
    other_objects: Sequence[Mapping[str, Any]] = ()
    presets: SharedPresets = MappingProxyType({})

    def select_ceilings(self, namespace: str | None) -> list[Ceiling]:
        """Return the ceilings whose selector matches `namespace`, or all if the file lacks that Namespace."""
        for resource in self.other_objects:
            metadata = _as_mapping(resource.get("metadata"))
            if resource.get("kind") == "Namespace" and namespace and metadata.get("name") == namespace:
                labels = {**_as_mapping(metadata.get("labels")), "kubernetes.io/metadata.name": namespace}
                return [ceiling for ceiling in self.ceilings if ceiling.spec.namespace_selector.matches_labels(labels)]
        return self.ceilings


def load_policy_file(data: bytes | str, other_presets: SharedPresets | None = None) -> PolicyFile:
    """The file's policies may use its own presets, and `other_presets`."""
    try:
        yaml_documents = parse_yaml(data)
    except YamlError as error:
        return PolicyFile([], [], [LocatedFinding(error.line, Finding((), str(error)))])
    other_objects = [yaml_document.value for yaml_document in yaml_documents if not _is_policy(yaml_document.value)]
    documents: dict[tuple[str | None, str], PolicyDocument] = {}
    ceilings: list[Ceiling] = []
    errors: list[LocatedFinding] = []
    presets = _load_presets(yaml_documents, errors)
    available_presets = {**(other_presets or {}), **presets}
    for yaml_document in yaml_documents:
        if not _is_policy(yaml_document.value) or _is_preset(yaml_document.value):
            continue
        if envelope_errors := _validate_envelope(yaml_document.value):
            errors += _locate_findings(yaml_document, envelope_errors)
            continue
        name, namespace = yaml_document.value["metadata"]["name"], yaml_document.value["metadata"].get("namespace")
        is_ceiling = yaml_document.value["kind"] == CEILING_KIND
        if any(ceiling.name == name for ceiling in ceilings) if is_ceiling else (namespace, name) in documents:
            errors += _locate_findings(
                yaml_document, [Finding(("metadata", "name"), f'"{name}" is in this file twice; rename one')]
            )
        try:
            if is_ceiling:
                ceilings.append(load_ceiling(name, yaml_document.value["spec"]))
            else:
                documents[namespace, name] = PolicyDocument(
                    name,
                    namespace,
                    load_spec(yaml_document.value["spec"], available_presets),
                    other_objects,
                    yaml_document,
                )
        except PolicyError as error:
            errors += _locate_findings(yaml_document, error.findings, "spec")
    return PolicyFile(list(documents.values()), ceilings, errors, other_objects, presets)


def _load_presets(yaml_documents: Iterable[YamlDocument], errors: list[LocatedFinding]) -> SharedPresets:
    """Return the valid presets, and add to `errors` for the others."""
    presets = {}
    for yaml_document in (document for document in yaml_documents if _is_preset(document.value)):
        from outgate.loader.shared_presets import check_preset_name, load_preset

        if envelope_errors := _validate_envelope(yaml_document.value):
            errors += _locate_findings(yaml_document, envelope_errors)
            continue
        name = yaml_document.value["metadata"]["name"]
        if message := f'"{name}" is in this file twice; rename one' if name in presets else check_preset_name(name):
            errors += _locate_findings(yaml_document, [Finding(("metadata", "name"), message)])
        try:
            presets[name] = load_preset(name, yaml_document.value["spec"])
        except PolicyError as error:
            errors += _locate_findings(yaml_document, error.findings, "spec")
    return presets


def _is_preset(value: object) -> bool:
    return _is_policy(value) and str(_as_mapping(value).get("kind")).lower().endswith("preset")


def _locate_findings(yaml_document: YamlDocument, findings: Iterable[Finding], *prefix: str) -> list[LocatedFinding]:
    located_findings = [
        LocatedFinding(yaml_document.get_line((*prefix, *finding.field)), finding) for finding in findings
    ]
    return sorted(located_findings, key=lambda located: located.line)


def _as_mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}


def _is_policy(value: object) -> bool:
    """Whether to validate `value` as a policy. True unless it is clearly another kind, so that a typo is reported."""
    kind, version = str(_as_mapping(value).get("kind", KIND)), str(_as_mapping(value).get("apiVersion"))
    return kind.lower() in (KIND.lower(), CEILING_KIND.lower(), PRESET_KIND.lower()) or version.startswith(GROUP)


def _validate_envelope(value: object) -> list[Finding]:
    report = FindingCollector()
    if not isinstance(value, dict):
        report.add_error("this is not a Kubernetes object; start with apiVersion, kind, metadata and spec")
        return report.findings
    kind = CEILING_KIND if str(value.get("kind")).lower().startswith("cluster") else KIND
    kind = PRESET_KIND if _is_preset(value) else kind
    for field, expected in (("apiVersion", API_VERSION), ("kind", kind)):
        if value.get(field) != expected:
            problem = f'"{value[field]}" is not known' if value.get(field) else "is missing"
            alternatives = f", {CEILING_KIND} or {PRESET_KIND}" if expected == KIND and not value.get(field) else ""
            report.for_field(field).add_error(f"{problem}; write {field}: {expected}{alternatives}")
    for field in value:
        if field not in _TOP_LEVEL_FIELDS:
            fix = (
                "indent it under spec"
                if field in Spec.__struct_encode_fields__
                else suggest_correction(field, _TOP_LEVEL_FIELDS)
            )
            report.for_field(field).add_error(f'"{field}" is not a field here; {fix}')
    metadata = _as_mapping(value.get("metadata"))
    for field in ("name", "namespace"):
        name = metadata.get(field)
        if (name is not None or field == "name") and not (isinstance(name, str) and _NAME.fullmatch(name)):
            problem = "is missing" if name is None else f'"{name}" is not a valid name'
            report.for_field("metadata", field).add_error(
                f"{problem}; use up to 63 lower-case letters, digits and dashes"
            )
    if not isinstance(value.get("spec"), dict):
        report.for_field("spec").add_error(
            "is missing or not a mapping; write spec: {} " + ("to deny everything" if kind == KIND else "at least")
        )
    return report.findings
