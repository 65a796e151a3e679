"""Validation errors and warnings, each with the path of its field."""

from collections.abc import Callable, Iterable

import msgspec

SpecPath = tuple[str | int, ...]


class Finding(msgspec.Struct, frozen=True):
    """`field` is a path below `spec`. `message` names the value and the fix."""

    field: SpecPath
    message: str
    error: bool = True

    def __str__(self) -> str:
        path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in self.field)
        return f"{path.removeprefix('.')}: {self.message}" if path else self.message


class PolicyError(Exception):
    def __init__(self, findings: Iterable[Finding]) -> None:
        self.findings = tuple(findings)
        super().__init__("; ".join(map(str, self.findings)))


class FindingCollector:
    """Collects findings. `for_field("http", 2)` returns a view that adds them under that path."""

    def __init__(self, findings: list[Finding] | None = None, field: SpecPath = ()) -> None:
        self.findings = [] if findings is None else findings
        self.field = field

    def for_field(self, *steps: str | int) -> FindingCollector:
        return FindingCollector(self.findings, (*self.field, *steps))

    def add_error(self, message: str) -> None:
        self.findings.append(Finding(self.field, message))

    def add_warning(self, message: str) -> None:
        self.findings.append(Finding(self.field, message, error=False))

    def parse_items[Parsed](self, texts: Iterable[str], parse: Callable[[str], Parsed]) -> tuple[Parsed, ...]:
        """Parse each item, and record each `ValueError` as an error at the item's index."""
        parsed = []
        for index, text in enumerate(texts):
            try:
                parsed.append(parse(text))
            except ValueError as error:
                self.for_field(index).add_error(str(error))
        return tuple(parsed)
