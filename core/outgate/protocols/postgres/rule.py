"""A compiled PostgreSQL rule.

One rule must permit everything that a statement does, because the statement runs once, with one row limit and one set
of settings. A deny rule matches if it names anything that the statement does.
"""

import re
from collections.abc import Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

from outgate.action import ActionPart
from outgate.model.base import Class
from outgate.model.postgres import PostgresRule
from outgate.policy.findings import FindingCollector
from outgate.policy.rules import CompileContext, Rule
from outgate.protocols.http.rule import validate_ca
from outgate.protocols.postgres.action import PostgresAction
from outgate.protocols.postgres.allowlists import HARMLESS_FUNCTIONS, TASK_SETTING
from outgate.protocols.postgres.columns import Column
from outgate.protocols.postgres.queries import ALL_COLUMNS, Table
from outgate.protocols.postgres.statements import Command, Statement
from outgate.reasons import ActionRefusedError, Reason
from outgate.state import State

TASK_PARAMETER = re.compile(r"\{task\.([A-Za-z_][A-Za-z0-9_-]*)\}")

_IDENTIFIER = re.compile(r'[^\s.*"\0]{1,63}')
_CUSTOM_SETTING = re.compile(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)+", re.ASCII)
_PERMITTING_FIELDS = {
    "denyColumns": "deny_columns",
    "maxRows": "max_rows",
    "settings": "settings",
    "upstreamCA": "upstream_ca",
}


def _split_name(text: str, form: str) -> list[str]:
    names = text.split(".")
    if len(names) != form.count(".") + 1 or not all(map(_IDENTIFIER.fullmatch, names)):
        raise ValueError(f'"{text}" is not a qualified name; write {form}, without quotes, as the catalogue spells it')
    return names


def _parse_table(text: str) -> Table:
    if text.endswith(".*") and _IDENTIFIER.fullmatch(schema := text.removesuffix(".*")):
        return Table(schema, "*")
    return Table(*_split_name(text, "schema.table"))


def _parse_column(text: str) -> Column:
    schema, table, name = _split_name(text.partition(" as ")[0], "schema.table.column")
    return Column(Table(schema, table), name)


def _parse_function(text: str, *, denies: bool) -> str:
    names = text.split(".") if _IDENTIFIER.fullmatch(text) else _split_name(text, "schema.function")
    if names[-1] == "set_config":
        raise ValueError("set_config could change the role or a rule's settings; remove it")
    if denies and text.removeprefix("pg_catalog.") in HARMLESS_FUNCTIONS:
        raise ValueError(f'"{text}" is a harmless built-in function, which no rule evaluates; remove it')
    return text


class StatementPart(ActionPart, frozen=True, kw_only=True):
    """What the rules evaluate. `functions` and `columns` include the calls that are written as `alias.name`."""

    statement: Statement
    functions: frozenset[str]
    columns: frozenset[tuple[Table, str]]


def _create_part(statement: Statement, row_functions: frozenset[str], phase: str) -> StatementPart:
    row_calls = [(table, name) for table, name in statement.qualified_columns if name in row_functions]
    functions = statement.functions | ({name for _, name in row_calls} - HARMLESS_FUNCTIONS)
    descriptions = [*(f"{kind} {table}" for kind, table in statement.accesses), *(f"{f}()" for f in sorted(functions))]
    is_read = statement.kinds <= {"select"} and not functions
    return StatementPart(
        summary=", ".join(descriptions) or ("connect" if phase == "connect" else "no table"),
        read=is_read,
        preliminary=phase != "execute" or statement.command is Command.PREPARE or not descriptions,
        follow_up=is_read and statement.command is Command.FETCH,
        statement=statement,
        functions=functions,
        columns=statement.columns | {(table, ALL_COLUMNS) for table, _ in row_calls if table},
    )


_create_part_cached = lru_cache(maxsize=512)(_create_part)


def get_statement_part(action: PostgresAction) -> StatementPart:
    statement = action.get_statement()
    create = _create_part_cached if len(statement.columns) + len(statement.qualified_columns) < 500 else _create_part
    return create(statement, action.row_functions, action.phase)


class CompiledPostgresRule(Rule):
    def __init__(self, spec: PostgresRule, context: CompileContext, report: FindingCollector) -> None:
        self.spec = spec
        self._kinds = frozenset[str](spec.statements)
        writes = ", ".join(sorted(self._kinds - {"select"}))
        super().__init__(spec, "postgres", context, report, credential=spec.credential, permits=writes or None)
        self.tables = report.for_field("tables").parse_items(spec.tables, _parse_table)
        self._tables = frozenset(self.tables)
        functions = report.for_field("functions").parse_items(
            spec.functions, partial(_parse_function, denies=self.denies)
        )
        # A call with no schema resolves to one of the two schemas of the search path.
        self._functions = {*functions, *(re.sub(r"^(public|pg_catalog)\.", "", name) for name in functions)}
        self._functions |= {
            f"{schema}.{name}" for schema in ("public", "pg_catalog") for name in functions if "." not in name
        }
        self.denied_columns = report.for_field("denyColumns").parse_items(spec.deny_columns, _parse_column)
        self.guarded_columns = report.for_field("guard").parse_items(spec.guard, _parse_column)
        self.vouching_columns = report.for_field("vouches").parse_items(spec.vouches, _parse_column)
        self.owner_columns = report.for_field("owner").parse_items(spec.owner, _parse_column)
        if self.denies:
            for name, field in _PERMITTING_FIELDS.items():
                if getattr(spec, field):
                    report.for_field(name).add_error(f'rule "{spec.name}" denies, so {name} has no effect; remove it')
        else:
            self._validate_permitting_rule(writes, report)

    def _validate_permitting_rule(self, writes: str, report: FindingCollector) -> None:
        spec, rule = self.spec, f'rule "{self.name}"'
        for field, example in (("databases", "[shop]"), ("statements", "[select]"), ("credential", "NAME")):
            if not getattr(spec, field):
                report.for_field(field).add_error(f"{rule} has no {field}; add {field}: {example}")
        if not spec.tables and not spec.functions:
            report.for_field("tables").add_error(f"{rule} names no table; add one, such as public.orders or public.*")
        if writes and spec.class_ is Class.READ:
            report.for_field("class").add_error(f"{rule} permits {writes}, and class read is read-only; use write")
        if spec.upstream_ca and not spec.tls:
            report.for_field("upstreamCA").add_error(f"{rule} has tls: false, so upstreamCA has no effect; remove one")
        elif spec.upstream_ca:
            validate_ca(spec.upstream_ca, report.for_field("upstreamCA"))
        if spec.vouches_always and not spec.vouches:
            report.for_field("vouchesAlways").add_error(f"{rule} vouches for no column; add vouches")
        for name, value in spec.settings.items():
            if not _CUSTOM_SETTING.fullmatch(name) or name.lower() == TASK_SETTING:
                report.for_field("settings", name).add_error(f'"{name}" is not a custom setting, such as app.tenant')
            elif "{task" in TASK_PARAMETER.sub("", value):
                report.for_field("settings", name).add_error(f'"{value}" has an invalid parameter; write {{task.NAME}}')
        columns_by_field = {"denyColumns": self.denied_columns, "guard": self.guarded_columns}
        for field, columns in (
            columns_by_field | {"vouches": self.vouching_columns, "owner": self.owner_columns}
        ).items():
            for column in columns:
                if not self._lists_table(column.table):
                    report.for_field(field).add_error(f'"{column}" is in no table of {rule}; add {column.table}')

    @property
    def matches_all(self) -> bool:
        spec = self.spec
        return self.denies and not (spec.databases or spec.statements or spec.tables or spec.functions)

    @cached_property
    def inspects_content(self) -> bool:
        return True

    def get_variants(self, action: Any) -> Sequence[StatementPart]:
        return (get_statement_part(action),)

    def parse_parts(self, action: Any, variant: Any) -> Sequence[ActionPart]:
        return (variant,)

    def matches_target(self, action: Any, variant: Any, state: State) -> bool:
        return action.database in self.spec.databases or not self.spec.databases

    def matches_part(self, action: Any, variant: Any, part: ActionPart | None, state: State) -> bool:
        if self.denies:
            return self._overlaps(variant)
        for column in self.denied_columns:
            if column in variant.columns or (column.table, ALL_COLUMNS) in variant.columns:
                detail = f'Rule "{self.name}" denies the column {column}. Name other columns, with no * or whole row.'
                raise ActionRefusedError(Reason.RULE_DENIES, detail)
        if excess := self._find_excess(variant):
            # A statement must not avoid this rule by naming one more table, so that a later rule matches.
            spec = self.spec
            if (self.restricts or spec.max_rows or spec.settings or spec.guard or spec.owner) and self._overlaps(
                variant
            ):
                detail = f'Rule "{self.name}" restricts a part of this statement, and does not list {excess}.'
                raise ActionRefusedError(Reason.NO_RULE, detail)
            return False
        if action.credential not in (None, self.spec.credential):
            detail = f'Rule "{self.name}" has another credential than the rule that opened this connection.'
            raise ActionRefusedError(Reason.AMBIGUOUS, detail)
        if self.spec.settings and not variant.preliminary:
            self.resolve_settings(state)
        return True

    def describe_mismatch(self, action: Any, variant: Any, part: ActionPart | None, state: State) -> str:
        if not self.matches_target(action, variant, state):
            return f"is only for the databases {', '.join(self.spec.databases[:8])}"
        return f"does not list {self._find_excess(variant)}"

    def resolve_settings(self, state: State) -> dict[str, str]:
        """Return `settings` with the task's parameters. Raise `ActionRefusedError` if the task lacks one."""

        def get_parameter(match: re.Match[str]) -> str:
            if (value := state.task.params.get(match[1])) is None:
                detail = f'Rule "{self.name}" needs the task parameter "{match[1]}".'
                raise ActionRefusedError(Reason.OUTSIDE_TASK, detail)
            return str(value)

        return {name: TASK_PARAMETER.sub(get_parameter, value) for name, value in self.spec.settings.items()}

    def _lists_table(self, table: Table) -> bool:
        return table in self._tables or (table.schema, "*") in self._tables

    def _find_excess(self, part: StatementPart) -> str | None:
        """Describe something that the statement does and this rule does not list."""
        statement = part.statement
        for kind in statement.kinds or (("select",) if part.functions else ()):
            if kind not in self._kinds:
                return f"{kind} under statements"
        for access in statement.accesses:
            if not self._lists_table(access.table):
                return f"{access.table} under tables"
        for name in part.functions:
            if name not in self._functions:
                return f"{name} under functions"
        return None

    def _overlaps(self, part: StatementPart) -> bool:
        """Whether the statement does anything that this rule names. Any write can also read, as with RETURNING."""
        if not self._functions.isdisjoint(part.functions):
            return True
        matches_any_kind = not self._kinds or (self.denies and "select" in self._kinds)
        if self._tables:
            accesses = part.statement.accesses
            return any((matches_any_kind or kind in self._kinds) and self._lists_table(t) for kind, t in accesses)
        return not self._functions and (not self._kinds or not self._kinds.isdisjoint(part.statement.kinds))
