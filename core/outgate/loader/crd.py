"""The CustomResourceDefinitions, derived from the model."""

from copy import copy
from typing import Any

import msgspec

from outgate.model.ceiling import CEILING_KIND, CEILING_PLURAL, CeilingSpec
from outgate.model.preset import PRESET_KIND, PRESET_PLURAL, PresetSpec
from outgate.model.spec import GROUP, KIND, PLURAL, VERSION, Spec

Schema = dict[str, Any]

_SUPPORTED_KEYWORDS = (
    "type",
    "enum",
    "pattern",
    "minLength",
    "maxLength",
    "minimum",
    "maximum",
    "minItems",
    "maxItems",
)


def _build_field(type: str, description: str, **extra_fields: object) -> Schema:
    return {"type": type, "description": description, **extra_fields}


_CONDITION = {
    "type": "object",
    "required": ["type", "status"],
    "properties": {
        "type": _build_field("string", "Ready: the policy is served to sidecars. Confined: each of its pods has one."),
        "status": _build_field("string", "Whether the condition holds.", enum=["True", "False", "Unknown"]),
        "reason": _build_field("string", "One word for the cause."),
        "message": _build_field("string", "The cause, for a person."),
        "lastTransitionTime": _build_field("string", "When the status last changed.", format="date-time"),
        "observedGeneration": _build_field("integer", "The generation that the condition describes."),
    },
}
_STATUS = {
    "conditions": {
        **_build_field("array", "The operator's view of the policy.", items=_CONDITION),
        "x-kubernetes-list-type": "map",
        "x-kubernetes-list-map-keys": ["type"],
    },
    "observedGeneration": _build_field("integer", "The generation that the operator last compiled."),
    "rules": _build_field("integer", "How many rules the policy has, with its presets expanded."),
    "unconfinedPods": _build_field("array", "The first pods that have no sidecar.", items={"type": "string"}),
    "unconfinedPodCount": _build_field("integer", "How many pods of the policy have no sidecar."),
    "ceilings": _build_field("array", "The ClusterAgentPolicies that limit this one.", items={"type": "string"}),
    "ceilingEffects": _build_field("array", "What they change of it.", items={"type": "string"}),
    "auditModeForbidden": _build_field("boolean", "The policy asks for audit mode, and a ceiling enforces it."),
}
_STOPPED_POLICY = {
    "type": "object",
    "properties": {
        "policy": _build_field("string", "Its namespace and name."),
        "message": _build_field("string", "What exceeds the ceiling."),
    },
}
_CEILING_STATUS = {
    "observedGeneration": _build_field("integer", "The generation that this status describes."),
    "stopped": _build_field("integer", "How many policies the ceiling stops."),
    "restricted": _build_field("integer", "How many policies it narrows."),
    "stoppedPolicies": _build_field("array", "Policies whose pods it denies everything.", items=_STOPPED_POLICY),
    "restrictedPolicies": _build_field("array", "Policies that it narrows.", items={"type": "string"}),
}
_COLUMNS = [
    {"name": "Ready", "type": "string", "jsonPath": '.status.conditions[?(@.type=="Ready")].status'},
    {"name": "Confined", "type": "string", "jsonPath": '.status.conditions[?(@.type=="Confined")].status'},
    {"name": "Mode", "type": "string", "jsonPath": ".spec.mode"},
    {"name": "Locked", "type": "boolean", "jsonPath": ".spec.locked"},
    {"name": "Rules", "type": "integer", "jsonPath": ".status.rules"},
    {"name": "Accounts", "type": "string", "jsonPath": ".spec.serviceAccounts"},
    {"name": "Ceilings", "type": "string", "jsonPath": ".status.ceilings", "priority": 1},
    {"name": "Message", "type": "string", "jsonPath": '.status.conditions[?(@.type=="Ready")].message', "priority": 1},
    {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
]


def build_policy_crd() -> Schema:
    (root,), definitions = msgspec.json.schema_components([Spec], ref_template="{name}")
    spec = _to_structural_schema(
        {**root, "description": "What the agent may do. Anything else is denied."}, definitions
    )
    for column in ("mode", "locked"):
        spec["properties"][column]["default"] = definitions["Spec"]["properties"][column]["default"]
    status = _build_field("object", "Set by the operator.", properties=_STATUS)
    schema = _build_field(
        "object",
        "The rules for the pods that carry the label outgate.dev/policy with this name.",
        required=["spec"],
        properties={"spec": spec, "status": status},
    )
    extra_fields = {"subresources": {"status": {}}, "additionalPrinterColumns": _COLUMNS}
    return _build_crd(KIND, PLURAL, "agp", "Namespaced", schema, extra_fields)


def build_ceiling_crd() -> Schema:
    (root,), definitions = msgspec.json.schema_components([CeilingSpec], ref_template="{name}")
    spec = _to_structural_schema(
        {**root, "description": "What no policy in the selected namespaces can exceed."}, definitions
    )
    properties = {"spec": spec, "status": _build_field("object", "Set by the operator.", properties=_CEILING_STATUS)}
    schema = _build_field("object", "A ceiling on AgentPolicies.", required=["spec"], properties=properties)
    columns = [
        {"name": "Approval above", "type": "string", "jsonPath": ".spec.approvalAbove"},
        {"name": "Stopped", "type": "integer", "jsonPath": ".status.stopped"},
        {"name": "Restricted", "type": "integer", "jsonPath": ".status.restricted"},
        _COLUMNS[-1],
    ]
    extra_fields = {"subresources": {"status": {}}, "additionalPrinterColumns": columns}
    return _build_crd(CEILING_KIND, CEILING_PLURAL, "cagp", "Cluster", schema, extra_fields)


def build_preset_crd() -> Schema:
    (root,), definitions = msgspec.json.schema_components([PresetSpec], ref_template="{name}")
    spec = _to_structural_schema({**root, "description": "The rules, and their parameters."}, definitions)
    schema = _build_field(
        "object", "Rules that any AgentPolicy can name as its preset.", required=["spec"], properties={"spec": spec}
    )
    return _build_crd(PRESET_KIND, PRESET_PLURAL, "cagps", "Cluster", schema, {})


def _build_crd(kind: str, plural: str, short_name: str, scope: str, schema: Schema, extra_fields: Schema) -> Schema:
    version = {"name": VERSION, "served": True, "storage": True, **extra_fields, "schema": {"openAPIV3Schema": schema}}
    names = {
        "kind": kind,
        "listKind": f"{kind}List",
        "plural": plural,
        "singular": kind.lower(),
        "shortNames": [short_name],
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{GROUP}"},
        "spec": {"group": GROUP, "scope": scope, "names": names, "versions": [version]},
    }


def _to_structural_schema(schema: Schema, definitions: dict[str, Schema]) -> Schema:
    """Convert a JSON Schema to a structural schema.

    The API server would silently prune an unknown or null field. Both are preserved, so that admission can reject them.
    """
    keywords = {key: value for key, value in schema.items() if key not in ("$ref", "anyOf")}
    if "$ref" in schema:
        return _to_structural_schema({**definitions[schema["$ref"]], **keywords}, definitions)
    if "anyOf" in schema:
        options = [option for option in schema["anyOf"] if option != {"type": "null"}]
        return {
            **_to_structural_schema({**options[0], **keywords} if len(options) == 1 else keywords, definitions),
            "nullable": True,
        }

    result = {"description": schema["description"]} if "description" in schema else {}
    if result and isinstance(default := schema.get("default"), str | int) and default not in ("", False):
        result["description"] += f" Default: {msgspec.json.encode(default).decode()}."
    result |= {key: copy(schema[key]) for key in _SUPPORTED_KEYWORDS if key in schema}
    if "enum" in schema:
        result["type"] = "integer" if isinstance(schema["enum"][0], int) else "string"
    if result.get("type") == "array":
        result["items"] = _to_structural_schema(schema.get("items", {}), definitions)
    if result.get("type", "object") == "object":
        result["x-kubernetes-preserve-unknown-fields"] = True
    if schema.get("required"):
        result["required"] = list(schema["required"])
    if schema.get("properties"):
        authored_fields = {name: field for name, field in schema["properties"].items() if "compiled" not in field}
        result["properties"] = {
            name: _to_structural_schema(field, definitions) for name, field in authored_fields.items()
        }
    return result
