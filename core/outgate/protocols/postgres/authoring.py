"""Builds SQL statements from command lines, test files, records and rules, and drafts rules for them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import unquote

import msgspec

from outgate.action import Action, Destination
from outgate.authoring.cases import CaseStep, encode_body
from outgate.authoring.reconstruction import MissingData, RecordedAction
from outgate.policy.hosts import parse_destination
from outgate.protocols.authoring import (
    DrillInput,
    ExplainOptions,
    HostUsage,
    ProtocolAuthoring,
    StepKind,
    SuggestedRule,
    fill_wildcards,
    split_words,
)
from outgate.protocols.base import Facts
from outgate.protocols.postgres.action import PostgresAction
from outgate.protocols.postgres.rule import CompiledPostgresRule, get_statement_part
from outgate.protocols.postgres.values import Value
from outgate.reasons import ActionRefusedError

_SYNTAX = "HOST:PORT/DATABASE SQL"
_TEMPLATES = {
    "select": "SELECT {column} FROM {table} WHERE {column} = $1",
    "insert": "INSERT INTO {table} ({column}, drill_text) VALUES ($1, $2)",
    "update": "UPDATE {table} SET drill_text = $2 WHERE {column} = $1",
    "delete": "DELETE FROM {table} WHERE {column} = $1",
    "truncate": "TRUNCATE {table}",
    "create": "CREATE TABLE {table} ()",
    "alter": "ALTER TABLE {table} ADD COLUMN drill text",
    "drop": "DROP TABLE {table}",
}


class _PostgresFacts(msgspec.Struct):
    postgres: Literal["connect", "prepare", "execute"]
    parameters: int = 0
    source: str = ""
    token: bool = False


def build_statement(url: str, sql: str, parameters: Sequence[object] = ()) -> PostgresAction:
    authority, _, database = url.removeprefix("postgres://").partition("/")
    if not database:
        raise ValueError(f'"{url}" names no database')
    values = tuple(Value(None if value is None else encode_body(value)) for value in parameters)
    return PostgresAction(parse_destination("postgres", authority), unquote(database), sql, parameters=values)


def _build_step_action(step: CaseStep) -> Action:
    url, sql = split_words(step.postgres, 2)
    return build_statement(url, sql, step.parameters)


def _quote_name(*names: str) -> str:
    return ".".join(f'"{name}"' for name in names)


@dataclass
class _PostgresHostUsage(HostUsage):
    """Statements with the same kinds share a rule, so that a write to one table permits none to another."""

    names: dict[tuple[str, tuple[str, ...]], tuple[set[str], set[str]]] = field(
        default_factory=lambda: defaultdict(lambda: (set(), set()))
    )

    def add_action(self, recorded: RecordedAction) -> None:
        action = recorded.action
        assert isinstance(action, PostgresAction)
        try:
            part = get_statement_part(action)
        except ActionRefusedError as refusal:
            raise ValueError(refusal.detail) from None
        if part.statement.kinds or part.functions:
            tables, functions = self.names[action.database, tuple(sorted(part.statement.kinds or {"select"}))]
            tables.update(str(access.table) for access in part.statement.accesses)
            functions.update(part.functions)

    def suggest_rules(self, destination: Destination, omitted: dict[str, str]) -> Iterator[SuggestedRule]:
        for (database, kinds), (tables, functions) in sorted(self.names.items()):
            rule = {
                "name": "-".join(kinds),
                "hosts": [destination.authority],
                "databases": [database],
                "statements": list(kinds),
                "tables": sorted(tables),
                **({"functions": sorted(functions)} if functions else {}),
            }
            if kinds != ("select",):
                rule["class"] = "write" if {"select", "insert", "update"}.issuperset(kinds) else "destructive"
            notes = ["Add the credential of this database's other rules."]
            yield SuggestedRule("postgres", rule, notes, complete=False)


class PostgresAuthoring(ProtocolAuthoring[CompiledPostgresRule]):
    syntax = f"postgres {_SYNTAX}"

    def parse_arguments(self, arguments: Sequence[str], options: ExplainOptions) -> Action:
        if len(arguments) < 3:
            raise ValueError(f'"{" ".join(arguments)}" has no statement')
        return build_statement(arguments[1], " ".join(arguments[2:]))

    def get_step_kinds(self) -> Mapping[str, StepKind]:
        return {"postgres": StepKind(_build_step_action, _SYNTAX, ("parameters",))}

    def rebuild_action(self, target: str, facts: Facts, missing_data: set[MissingData]) -> Action | None:
        if "postgres" not in facts:
            return None
        recorded_facts = msgspec.convert(facts, _PostgresFacts)
        url, _, sql = target.partition(" ")
        action = build_statement(url, sql)
        action.phase, action.source_sql = recorded_facts.postgres, recorded_facts.source
        if recorded_facts.parameters:
            missing_data.add(MissingData.PARAMETERS)
        if recorded_facts.token:
            missing_data.add(MissingData.TOKEN)
        return action

    def create_host_usage(self) -> HostUsage:
        return _PostgresHostUsage()

    def generate_actions(
        self, rule: CompiledPostgresRule, destination: Destination, drill_input: DrillInput
    ) -> Iterator[Action]:
        spec = rule.spec
        targets = [(column.table, column.name) for column in rule.guarded_columns]
        targets += ((table, "drill") for table in rule.tables)
        kinds = sorted(spec.statements, key=lambda kind: (kind == "select") != drill_input.read)
        statements = [
            _TEMPLATES[kind].format(table=_quote_name(table.schema, fill_wildcards(table.name)), column=f'"{column}"')
            for kind in kinds
            if kind in _TEMPLATES
            for table, column in targets
        ]
        verb = "CALL" if "call" in kinds else "SELECT"
        statements += (f"{verb} {_quote_name(*name.split('.'))}($1, $2)" for name in spec.functions)
        values = (Value((drill_input.address or "drill").encode()), Value(drill_input.text.encode()))
        for sql in statements:
            yield PostgresAction(destination, spec.databases[0], sql, parameters=values)
