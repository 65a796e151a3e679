"""The YAML dialect of kubectl, for reading and for writing.

kubectl and PyYAML disagree about unquoted scalars. For kubectl `y` and `n` are booleans, `1e-4`, `0o17` and `08` are
numbers, and `1:30` is a string. Outgate must read the values that the API server will get, and must quote any string
that either would read as something else.
"""

import re
from collections.abc import Hashable, Iterable
from typing import Any

import msgspec
import yaml

_TAG = "tag:yaml.org,2002:"
_TRUE = "y|Y|yes|Yes|YES|true|True|TRUE|on|On|ON"
_FALSE = "n|N|no|No|NO|false|False|FALSE|off|Off|OFF"
# kubectl removes every underscore from a scalar that starts with a digit or a sign, and then parses it as Go does.
_DIGITS = "[0-9][0-9_]*+"
_EXPONENT = f"(?:[eE]_*+[-+]?_*+{_DIGITS})?"
_SIGN = "(?:[-+]_*+)?"
_PATTERNS = {
    "null": "|~|null|Null|NULL",
    "bool": f"{_TRUE}|{_FALSE}",
    "merge": "<<",
    "int": f"{_SIGN}(?:0_*+(?:[xX]_*+[0-9a-fA-F][0-9a-fA-F_]*+|[oO]_*+[0-7][0-7_]*+|[bB]_*+[01][01_]*+|[0-7_]*+)"
    "|[1-9][0-9_]*+)",
    "float": rf"{_SIGN}(?:\._*+{_DIGITS}|{_DIGITS}(?:\.[0-9_]*+)?){_EXPONENT}|[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN)",
}


class KubectlLoader(yaml.CSafeLoader):
    """Constructs only JSON values: keys and dates are strings."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012
    _is_kubernetes_object = False

    def construct_document(self, node: yaml.Node) -> Any:
        self._is_kubernetes_object = isinstance(node, yaml.MappingNode) and any(
            k.value == "kind" for k, _ in node.value
        )
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        self.flatten_mapping(node)
        return {self._construct_key(key): self.construct_object(value, deep) for key, value in node.value}

    def _construct_key(self, node: yaml.ScalarNode) -> str:
        """kubectl turns the key `on` into "true". Outgate's own files never pass through kubectl, and keep it."""
        if self._is_kubernetes_object and node.tag in (f"{_TAG}bool", f"{_TAG}int"):
            return msgspec.json.encode(self.construct_object(node)).decode()
        return str(node.value)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _construct_bool(_: KubectlLoader, node: yaml.ScalarNode) -> bool:
    return (dict.fromkeys(_TRUE.split("|"), True) | dict.fromkeys(_FALSE.split("|"), False))[node.value]


def _construct_int(_: KubectlLoader, node: yaml.ScalarNode) -> int:
    text = node.value.replace("_", "")
    return int(text, 8 if re.fullmatch("[-+]?0[0-7]+", text) else 0)


def _construct_float(loader: KubectlLoader, node: yaml.ScalarNode) -> float:
    """Return an integer where JSON has one, as it does for `1e3`."""
    value = loader.construct_yaml_float(node)
    return int(value) if value.is_integer() else value


for _name, _pattern in _PATTERNS.items():
    for _class in (KubectlLoader, _Dumper):
        _class.add_implicit_resolver(_TAG + _name, re.compile(rf"(?:{_pattern})\Z"), None)
for _name in ("timestamp", "value", "binary"):
    KubectlLoader.add_constructor(_TAG + _name, lambda _, node: str(node.value))
KubectlLoader.add_constructor(f"{_TAG}bool", _construct_bool)
KubectlLoader.add_constructor(f"{_TAG}int", _construct_int)
KubectlLoader.add_constructor(f"{_TAG}float", _construct_float)


def dump_documents(documents: Iterable[Any], *, width: int = 120, **options: Any) -> str:
    """Return `documents` as YAML, in their own key order. `options` are those of `yaml.dump_all`."""
    text: str = yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=width, **options)
    return text
