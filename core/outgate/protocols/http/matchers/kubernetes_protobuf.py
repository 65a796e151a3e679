"""Decodes the protobuf bodies of the Kubernetes API into the JSON form that rules and cards use.

`kubernetes_descriptors.bin` has the stable API's descriptors from Kubernetes 1.34 (Apache 2.0, the Kubernetes authors).
A field that they lack is refused, since a newer server would act on it unseen.
"""

import base64
import zlib
from datetime import UTC, datetime
from functools import cache
from importlib.resources import files
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory  # type: ignore[import-untyped]

MAX_PROTOBUF_BYTES = 3 * 2**20
"""Limit: An inspected Kubernetes body in protobuf, as in the API server. Beyond it, the request is refused with
`uninspectable`.
"""
MAX_PROTOBUF_VALUES = 200_000
"""Limit: Values in an inspected Kubernetes body in protobuf. Beyond it, the request is refused with `uninspectable`."""

_MAGIC = b"k8s\0"
_META = "k8s.io.apimachinery.pkg.apis.meta.v1"
# Go structs that JSON embeds in their parent, and protobuf nests.
_INLINE_FIELDS = frozenset(
    [
        "volumeSource",
        "persistentVolumeSource",
        "handler",
        "localObjectReference",
        "ephemeralContainerCommon",
        "ingressRuleValue",
    ]
)


@cache
def _load_descriptor_pool() -> Any:
    pool = descriptor_pool.DescriptorPool()
    data = zlib.decompress(files(__package__).joinpath("kubernetes_descriptors.bin").read_bytes())
    for file in descriptor_pb2.FileDescriptorSet.FromString(data).file:
        pool.Add(file)
    return pool


def decode_object(data: bytes) -> dict[str, Any]:
    """Return the object as JSON. Unlike kubectl's JSON, it has fields that are 0 or false. Raise `ValueError`."""
    if not data.startswith(_MAGIC) or len(data) > MAX_PROTOBUF_BYTES:
        raise ValueError(f"it lacks the Kubernetes prefix, or is over {MAX_PROTOBUF_BYTES >> 20} MiB")
    envelope = _parse_message("k8s.io.apimachinery.pkg.runtime.Unknown", data.removeprefix(_MAGIC))
    api_version, kind = envelope.typeMeta.apiVersion, envelope.typeMeta.kind
    if envelope.contentEncoding or envelope.contentType or not isinstance(api_version, str):
        raise ValueError("it wraps another encoding")
    group, _, version = api_version.rpartition("/")
    package = _META if kind == "DeleteOptions" else f"k8s.io.api.{group.partition('.')[0] or 'core'}.{version}"
    fields = _JsonConverter().convert_value(_parse_message(f"{package}.{kind}", envelope.raw))
    return {"apiVersion": api_version, "kind": kind, **fields}


def _parse_message(type_name: str, data: bytes) -> Any:
    try:
        parsed = message_factory.GetMessageClass(_load_descriptor_pool().FindMessageTypeByName(type_name))()
        parsed.ParseFromString(data)
    except KeyError, message.DecodeError:
        raise ValueError(f"it is not a known {type_name[-80:]!a}") from None
    size = parsed.ByteSize()
    parsed.DiscardUnknownFields()
    if parsed.ByteSize() != size:
        raise ValueError("it has a field that Kubernetes 1.34 does not")
    return parsed


class _JsonConverter:
    def __init__(self) -> None:
        self._value_count = 0

    def convert_value(self, value: Any) -> Any:
        self._value_count += 1
        if self._value_count > MAX_PROTOBUF_VALUES:
            raise ValueError(f"it has over {MAX_PROTOBUF_VALUES:,} values")
        if not isinstance(value, message.Message):
            return value
        match value.DESCRIPTOR.name:
            case "Time" | "MicroTime":
                seconds = min(max(value.seconds, 0), 2**37)
                return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ") if seconds else None
            case "Quantity":
                return value.string
            case "IntOrString":
                return value.strVal if value.type else value.intVal
        return self._convert_fields(value)

    def _convert_fields(self, parsed: Any) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for field, value in parsed.ListFields():
            if field.message_type and field.message_type.GetOptions().map_entry:
                value_field = field.message_type.fields_by_name["value"]
                fields[field.name] = {key: self._convert_item(value_field, value[key]) for key in value}
            elif field.is_repeated:
                fields[field.name] = [self._convert_item(field, item) for item in value]
            elif field.name in _INLINE_FIELDS and field.message_type:
                fields |= self._convert_fields(value)
            elif (converted := self._convert_item(field, value)) not in ("", None):
                fields[field.name] = converted
        return fields

    def _convert_item(self, field: Any, value: Any) -> Any:
        if field.type == field.TYPE_STRING and isinstance(value, bytes):
            raise ValueError(f"its {field.name} is not UTF-8")
        return self.convert_value(base64.b64encode(value).decode() if isinstance(value, bytes) else value)
