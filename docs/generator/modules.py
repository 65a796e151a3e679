"""The syntax tree of each source module."""

import ast
import importlib
from functools import cache
from pathlib import Path

PACKAGES = ("outgate", "outgate_sidecar", "outgate_operator", "outgate_review", "outgate_cli")


@cache
def parse_modules() -> list[tuple[str, ast.Module]]:
    """Return each module's dotted name and tree."""
    modules = []
    for package in PACKAGES:
        directory = Path(importlib.import_module(package).__path__[0])
        for path in sorted(directory.rglob("*.py")):
            name = ".".join(path.relative_to(directory.parent).with_suffix("").parts).removesuffix(".__init__")
            modules.append((name, ast.parse(path.read_bytes())))
    return modules
