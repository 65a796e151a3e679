"""Model APIs. A provider that fetches a URL or calls a remote tool is an exfiltration path, so both are refused.

Reference: Presets / Model presets

| Preset | Host | Permits |
|---|---|---|
| `anthropic` | `api.anthropic.com` | Messages, token counts, the list of models |
| `openai` | `api.openai.com` | Responses, chat completions, embeddings, the list of models |
| `gemini` | `generativelanguage.googleapis.com` | Generating content, token counts, embeddings, the list of models |
| `bedrock` | None: name the region's runtime host | Converse and ConverseStream |

`models` lists exact names, and binds fallbacks too. `dropRemoteTools` is for `anthropic` and `openai`. Inline media and
tools that the agent runs itself pass. `openai` also refuses search models, stored prompts and Azure's `data_sources`,
and `anthropic` a `container`. A stored conversation or `thread` can be continued by its id: each turn names its own
model and tools, and is evaluated like any call.
"""

from collections.abc import Iterable, Iterator
from typing import ClassVar

from outgate.model.prices import ModelApi, ModelName
from outgate.presets.base import BasePath, BasePathPreset, RawMapping

_RECURSIVE_REF = {"$ref": "#/$defs/anywhere"}
_DATA_URL = {"pattern": "^data:"}
_NONE: RawMapping = {"enum": [None, []]}


def _build_local_only_schema(
    nested_properties: RawMapping, opaque_keys: str, root_properties: RawMapping | None = None
) -> RawMapping:
    """Return a schema that applies `nested_properties` at every depth, except under the keys `opaque_keys`.

    Tools and URLs occur at many depths. The opaque keys hold the agent's own data, which may use any key.
    """
    recursive_schema = {
        "properties": nested_properties,
        "patternProperties": {f"^({opaque_keys})$": True},
        "additionalProperties": _RECURSIVE_REF,
        "items": _RECURSIVE_REF,
    }
    return {
        "description": "no URL for the provider to fetch and no tool that it runs itself, unless allowRemote is set",
        "type": "object",
        "allOf": [_RECURSIVE_REF, *([{"properties": root_properties}] if root_properties else [])],
        "$defs": {"anywhere": recursive_schema},
    }


def _build_array_schema(item: RawMapping) -> RawMapping:
    return {"type": ["array", "null"], "items": item}


class _ModelApi(BasePathPreset, frozen=True, kw_only=True):
    hint = (
        "In the preset's with, models lists the models, allowRemote permits remote content, and basePath sets the path."
    )
    api: ClassVar[ModelApi]
    call_paths: ClassVar[str]
    catalog_paths: ClassVar[str] = "/models /models/*"
    model_wildcard: ClassVar[str] = "*"
    schema: ClassVar[RawMapping]

    allow_remote: bool = False
    models: tuple[ModelName, ...] = ()

    def generate_rules(self) -> Iterator[RawMapping]:
        call: RawMapping = {"methods": ["POST"], "paths": self._get_model_paths(self.call_paths), "meter": self.api}
        if self.models and "{model}" not in self.call_paths:
            call["when"] = f"has(body.model) && body.model in {list(self.models)}"
        yield {"name": "calls", **call, "class": "read", **self._build_local_fields()}
        if self.allow_remote:
            yield {"name": "remote", **call, "class": "disclose", **self._build_remote_fields()}
        if self.catalog_paths:
            yield {"name": "models", "paths": self.prefix_paths(self.catalog_paths)}

    def _build_local_fields(self) -> RawMapping:
        return {"schema": self.schema}

    def _build_remote_fields(self) -> RawMapping:
        return {}

    def _get_model_paths(self, templates: str) -> list[str]:
        names = [name.replace("/", "%2F") for name in self.models] or [self.model_wildcard]
        return list(dict.fromkeys(path for name in names for path in self.prefix_paths(templates.format(model=name))))


class _TypedToolsApi(_ModelApi, frozen=True, kw_only=True):
    """An API in which each entry of `tools` has a `type`."""

    local_tool_types: ClassVar[list[str]]

    drop_remote_tools: bool = False

    def _build_local_fields(self) -> RawMapping:
        if self.drop_remote_tools:
            return {"schema": self.schema, "keepTools": self.local_tool_types}
        description = f"{self.schema['description']}; dropRemoteTools removes such tools"
        return {"schema": self.schema | {"description": description}}


_ANTHROPIC_DATED_TOOLS = (
    "bash text_editor computer computer_toolset memory wait tool_search_tool_regex tool_search_tool_bm25"
)
_ANTHROPIC_OPAQUE_KEYS = "input|input_schema|input_examples|schema"


def _build_anthropic_schema(tool_types: list[str], extra_properties: RawMapping | None = None) -> RawMapping:
    """In `tool_types`, `*` stands for a date."""
    tool = {"properties": {"type": {"pattern": f"^({'|'.join(tool_types)})$".replace("*", "[0-9]{8}")}}}
    return _build_local_only_schema(
        {
            "tools": _build_array_schema(tool),
            "definition": tool,
            "mcp_servers": _NONE,
            "source": {
                **_RECURSIVE_REF,
                "properties": {"type": {"enum": ["base64", "text", "content", "file"]}, "url": False},
            },
            **(extra_properties or {}),
        },
        opaque_keys=_ANTHROPIC_OPAQUE_KEYS,
        # A container is the provider's sandbox, with its own files and skills.
        root_properties={"container": _NONE},
    )


class Anthropic(_TypedToolsApi, frozen=True, kw_only=True):
    api = "anthropic"
    hosts = ("api.anthropic.com",)
    call_paths = "/messages /messages/count_tokens"
    local_tool_types = ["custom", *(f"{name}_*" for name in _ANTHROPIC_DATED_TOOLS.split())]  # noqa: RUF012
    schema = _build_anthropic_schema(local_tool_types)

    base_path: BasePath = "/v1"

    def _build_fallbacks_schema(self) -> RawMapping:
        """The value "default" is refused, since it lets the provider choose the model."""
        fallback = {"type": "object", "required": ["model"], "properties": {"model": {"enum": list(self.models)}}}
        return {"fallbacks": _build_array_schema(fallback)}

    def _build_local_fields(self) -> RawMapping:
        fields = _TypedToolsApi._build_local_fields(self)
        if self.models:
            description = f"{fields['schema']['description']}; fallbacks only from models"
            fields["schema"] = fields["schema"] | {
                "description": description,
                "properties": self._build_fallbacks_schema(),
            }
        return fields

    def _build_remote_fields(self) -> RawMapping:
        # The advisor tool calls a model of its own.
        tool = {"properties": {"model": {"enum": list(self.models)}}}
        schema = _build_local_only_schema(
            {"tools": _build_array_schema(tool), "definition": tool},
            _ANTHROPIC_OPAQUE_KEYS,
            self._build_fallbacks_schema(),
        )
        return {"schema": schema | {"description": "fallbacks and advisors only from models"}} if self.models else {}


class AnthropicV2(Anthropic, frozen=True, kw_only=True):
    additions = "the browser toolset, and tool search without a date"
    local_tool_types = [  # noqa: RUF012
        *Anthropic.local_tool_types,
        "browser_toolset_*",
        "tool_search_tool_regex",
        "tool_search_tool_bm25",
    ]
    schema = _build_anthropic_schema(local_tool_types)


_OPENAI_TOOLS = "function custom namespace tool_search apply_patch shell local_shell computer computer_use_preview"


class OpenAI(_TypedToolsApi, frozen=True, kw_only=True):
    api = "openai"
    hosts = ("api.openai.com",)
    call_paths = "/responses /responses/compact /responses/input_tokens /chat/completions /embeddings"
    local_tool_types = _OPENAI_TOOLS.split()
    schema = _build_local_only_schema(
        {
            "tools": _build_array_schema(
                {
                    **_RECURSIVE_REF,
                    "properties": {"type": {"enum": _OPENAI_TOOLS.split()}},
                    "if": {"properties": {"type": {"const": "shell"}}},
                    "then": {
                        "required": ["environment"],
                        "properties": {"environment": {"type": "object", "properties": {"type": {"const": "local"}}}},
                    },
                }
            ),
            **{
                f"{kind}_url": {**_DATA_URL, "properties": {"url": _DATA_URL}}
                for kind in ("image", "file", "audio", "video")
            },
        },
        opaque_keys="parameters|output_schema|schema|metadata",
        # A stored prompt has its own tools, and a search model fetches without any. Azure calls a data source's URL.
        root_properties={
            "prompt": _NONE,
            "data_sources": _NONE,
            "web_search_options": _NONE,
            "model": {"type": "string", "not": {"pattern": "(^|[^a-z])search|deep-research|:online"}},
        },
    )

    base_path: BasePath = "/v1"


class OpenAIV2(OpenAI, frozen=True, kw_only=True):
    additions = "polling and cancelling a background response"

    def generate_rules(self) -> Iterator[RawMapping]:
        yield from OpenAI.generate_rules(self)
        yield {"name": "poll", "paths": self.prefix_paths("/responses/resp_*"), "meter": self.api}
        yield {
            "name": "cancel",
            "methods": ["POST"],
            "paths": self.prefix_paths("/responses/resp_*/cancel"),
            "meter": self.api,
            "class": "read",
        }


_GEMINI_TOOL = {"propertyNames": {"pattern": "^(functionDeclarations|function_declarations|computerUse|computer_use)$"}}
_GEMINI_FILE = {"pattern": "^https://generativelanguage[.]googleapis[.]com/v1(beta)?/files/[a-z0-9-]+$"}


class Gemini(_ModelApi, frozen=True, kw_only=True):
    api = "gemini"
    hosts = ("generativelanguage.googleapis.com",)
    call_paths = " ".join(
        f"/models/{{model}}:{verb}"
        for verb in ("generateContent", "streamGenerateContent", "countTokens", "embedContent", "batchEmbedContents")
    )
    # Protobuf's JSON takes one object in place of a list of one.
    schema = _build_local_only_schema(
        {"tools": {**_GEMINI_TOOL, "items": {"type": "object", **_GEMINI_TOOL}}, "fileUri": _GEMINI_FILE},
        opaque_keys="args|response|response_?([jJ]son_?)?[sS]chema",
    )

    base_path: BasePath = "/v1beta"


class GeminiV2(Gemini, frozen=True, kw_only=True):
    additions = "the API at /v1, which Google's SDK calls by default"

    base_path: BasePath = ""

    def prefix_paths(self, paths: str, roots: Iterable[str] = ("",)) -> list[str]:
        return Gemini.prefix_paths(self, paths, roots if self.base_path else ("/v1", "/v1beta"))


class Bedrock(_ModelApi, frozen=True, kw_only=True):
    api = "bedrock"
    call_paths = "/model/{model}/converse /model/{model}/converse-stream"
    catalog_paths = ""
    # An ARN contains a slash.
    model_wildcard = "**"
    schema = _build_local_only_schema(
        {
            "tools": _build_array_schema({"propertyNames": {"pattern": "^(toolSpec|cachePoint)$"}}),
            "s3Location": False,
            "mcp_servers": _NONE,
        },
        opaque_keys="input|json",
    )


class BedrockV2(Bedrock, frozen=True, kw_only=True):
    additions = "InvokeModel with Anthropic's request format"

    def generate_rules(self) -> Iterator[RawMapping]:
        yield from Bedrock.generate_rules(self)
        # The body of InvokeModel is in the model's own format, and only Anthropic's is evaluated.
        paths = self._get_model_paths("/model/{model}/invoke /model/{model}/invoke-with-response-stream")
        schema = _build_anthropic_schema(AnthropicV2.local_tool_types, {"s3Location": False})
        call = {"methods": ["POST"], "paths": paths, "meter": self.api}
        yield {"name": "invoke", **call, "class": "read", "schema": schema | {"required": ["anthropic_version"]}}
        if self.allow_remote:
            yield {"name": "invoke-remote", **call, "class": "disclose"}
