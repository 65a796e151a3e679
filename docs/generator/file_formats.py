"""The files that users write besides policies, from the structs that they are decoded into."""

from collections.abc import Iterator, Mapping
from inspect import get_annotations
from typing import Any

import msgspec
from msgspec.structs import FieldInfo

from docs.generator.markdown import format_table
from outgate.authoring import cases
from outgate_review import config


def _format_field(field: FieldInfo) -> tuple[str, str, str]:
    description = next(meta.description for meta in reversed(field.type.__metadata__) if meta.description)
    has_default = isinstance(field.default, str | int | tuple) and field.default
    default = f"`{msgspec.json.encode(field.default).decode()}`" if has_default else ""
    return f"`{field.encode_name}`", "Required" if field.required else default, description


def _format_sections(structs: Mapping[str, type[Any]]) -> Iterator[str]:
    """Yield a heading and a table for each struct, without the fields that it inherits."""
    for heading, struct in structs.items():
        own_fields = (field for field in msgspec.structs.fields(struct) if field.name in get_annotations(struct))
        yield f"## {heading}"
        yield format_table(("Field", "Default", "Meaning"), map(_format_field, own_fields))


def generate_test_file_page() -> Iterator[str]:
    yield "# Test files"
    yield "The format that [`outgate test`](../authoring.md#test) reads. A step has one action, or `wait`."
    yield from _format_sections(
        {
            "The file": cases.CaseSuite,
            "A case": cases.Case,
            "A step": cases.CaseStep,
            "`mcp`": cases.McpStep,
            "`git`": cases.GitStep,
            "`response`": cases.StepResponse,
        }
    )


def generate_review_configuration_page() -> Iterator[str]:
    yield "# Review's configuration"
    yield (
        "The chart writes this file for `outgate review --config` from its [values](chart-values.md) under `review`. "
        "An unknown field is an error. Each secret is a file that is read at every use, so it rotates with no restart. "
        "Calls to channels and to the identity provider honour `HTTPS_PROXY` and `NO_PROXY`."
    )
    yield from _format_sections(
        {
            "The file": config.ReviewConfig,
            "`channels`": config.ChannelConfig,
            "`webhook`": config.WebhookConfig,
            "`slack`": config.SlackConfig,
            "`pagerduty`": config.PagerDutyConfig,
            "`people`": config.UserConfig,
            "`oidc`": config.OidcConfig,
            "`audit`": config.AuditConfig,
            "`database`": config.DatabaseConfig,
            "`keySecret`": config.SecretName,
            "`tls`": config.TlsConfig,
            "`listen`": config.ListenConfig,
            "`kubernetes`": config.KubernetesConfig,
        }
    )
