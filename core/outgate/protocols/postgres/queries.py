"""Finds the tables, functions and columns that a query or a table definition uses, at every depth.

The walk visits every node, whatever its type, so an expression that is unknown here cannot hide a subquery or a call.
A statement type with no handler is refused. The search path is `public`, so names resolve without the server.

Columns are attributed conservatively: aliases share one namespace across the statement, and an unqualified column is
attributed to every table. That can refuse a harmless statement, and cannot miss a use.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from outgate.protocols.postgres.allowlists import FUNCTION_COLUMNS, HARMLESS_FUNCTIONS, HARMLESS_SETTINGS
from outgate.protocols.postgres.parser import Node, get_constant, get_names
from outgate.reasons import ActionRefusedError, Reason

MAX_COLUMN_USES = 100_000
"""Limit: Tables times column names in one SQL statement. Beyond it, the statement is refused with `too-large`."""

ALL_COLUMNS = "*"
_PERMITTED_ALTERATIONS = frozenset(
    f"AT_{name}"
    for name in "AddColumn DropColumn AlterColumnType ColumnDefault SetNotNull DropNotNull AddConstraint "  # noqa: SIM905
    "DropConstraint ValidateConstraint".split()
)
_DROPPED_TYPES = ("OBJECT_TABLE", "OBJECT_VIEW", "OBJECT_MATVIEW", "OBJECT_INDEX")


class Table(NamedTuple):
    schema: str
    name: str

    def __str__(self) -> str:
        return f"{self.schema}.{self.name}"


class Access(NamedTuple):
    kind: str
    table: Table


class _Scope(NamedTuple):
    """`kind` applies to the tables found here. `tables` collects those of the innermost FROM, which `*` expands to."""

    kind: str
    cte_names: frozenset[str]
    tables: list[Table]


def create_unsupported_error(subject: str) -> ActionRefusedError:
    return ActionRefusedError(Reason.UNINSPECTABLE, f"No rule can permit {subject}.")


def resolve_table(relation: Node) -> Table:
    """The server searches pg_catalog first, and all of its tables have the prefix `pg_`."""
    name = relation["relname"]
    if relation.get("relpersistence") == "t":
        raise create_unsupported_error("a temporary table, which would hide a table of the same name")
    return Table(relation.get("schemaname") or ("pg_catalog" if name.startswith("pg_") else "public"), name)


class QueryAnalyzer:
    """`functions` has the calls that are not harmless. `columns` has pairs of a table and a column or `ALL_COLUMNS`.

    `qualified_columns` is the subset written as `alias.name`, which the server may read as the call `name(alias)`.
    """

    def __init__(self, root: Node) -> None:
        self.kinds: set[str] = set()
        self.accesses: list[Access] = []
        self.functions: set[str] = set()
        self.columns: set[tuple[Table, str]] = set()
        self.qualified_columns: set[tuple[Table | None, str]] = set()
        self._aliases: defaultdict[str, set[Table]] = defaultdict(set)
        self._function_columns: dict[str, frozenset[str]] = {}
        self._references: set[tuple[str | None, str]] = set()
        self._visit(root, _Scope("select", frozenset(), []))
        self._resolve_references()

    def _visit(self, value: Any, scope: _Scope) -> None:
        if type(value) is list:
            for item in value:
                self._visit(item, scope)
        elif "relname" in value:
            self._visit_relation(value, scope)
        else:
            for key, child in value.items():
                if handler := _HANDLERS.get(key):
                    handler(self, child, scope)
                elif key.endswith("Stmt") and key[0].isupper():
                    raise create_unsupported_error(f"this kind of statement ({key})")
                elif type(child) in (dict, list) and key != "A_Const":
                    self._visit(child, scope)

    def _visit_fields(self, node: Node, scope: _Scope, *skipped_keys: str) -> None:
        self._visit({key: child for key, child in node.items() if key not in skipped_keys}, scope)

    def _visit_relation(self, relation: Node, scope: _Scope) -> None:
        if "schemaname" in relation or relation["relname"] not in scope.cte_names:
            self._add_table(relation, scope, scope.kind)

    def _add_table(self, relation: Node, scope: _Scope, *kinds: str) -> Table:
        table, alias = resolve_table(relation), relation.get("alias", {})
        self.kinds.update(kinds)
        self.accesses += (Access(kind, table) for kind in kinds)
        self._aliases[alias.get("aliasname", table.name)].add(table)
        scope.tables.append(table)
        # A column list renames columns by position, and a definition can read or expose any of them.
        if "colnames" in alias or not {"create", "alter", "drop"}.isdisjoint(kinds):
            self.columns.add((table, ALL_COLUMNS))
        return table

    def _enter_query(self, node: Node, scope: _Scope, kind: str) -> _Scope:
        """Visit the WITH clause. Unless it is recursive, each of its queries sees only the names before its own."""
        clause, visible_names = node.get("withClause", {}), scope.cte_names
        expressions = [item["CommonTableExpr"] for item in clause.get("ctes", ())]
        if clause.get("recursive"):
            visible_names = visible_names.union(expression["ctename"] for expression in expressions)
        for expression in expressions:
            self._visit(expression, _Scope("select", visible_names, []))
            visible_names |= {expression["ctename"]}
        return _Scope(kind, visible_names, [])

    def _visit_select(self, node: Node, outer_scope: _Scope) -> None:
        # FOR UPDATE and FOR SHARE write row locks, in subqueries too.
        locks_rows = "lockingClause" in node or outer_scope.kind == "update"
        scope = self._enter_query(node, outer_scope, "update" if locks_rows else "select")
        if into := node.get("intoClause"):
            self._add_table(into["rel"], scope._replace(tables=[]), "create")
        for key in node.keys() & {"larg", "rarg"}:
            self._visit_select(node[key], scope)
        self._visit(node.get("fromClause", []), scope)
        self._visit_fields(node, scope, "withClause", "intoClause", "larg", "rarg", "fromClause", "lockingClause")

    def _visit_write(self, node: Node, outer_scope: _Scope, *kinds: str) -> Table:
        scope = self._enter_query(node, outer_scope, "select")
        table = self._add_table(node["relation"], scope, *kinds)
        returning = node.get("returningClause", {})
        row_names = [option["ReturningOption"]["value"] for option in returning.get("options", ())]
        for name in ("excluded", "old", "new", *row_names):
            self._aliases[name].add(table)
        self._add_assignments(table, node.get("targetList", []))
        self._visit_fields(node, scope, "withClause", "relation", "returningClause")
        self._visit(returning, scope)
        return table

    def _add_assignments(self, table: Table, targets: list[Node] | None) -> None:
        """`targets` is None for an INSERT with no column list."""
        names = [ALL_COLUMNS] if targets is None else [target["ResTarget"]["name"] for target in targets]
        self.columns.update((table, name) for name in names)

    def _visit_insert(self, node: Node, scope: _Scope) -> None:
        updates = node.get("onConflictClause", {}).get("targetList", [])
        table = self._visit_write(node, scope, "insert", *(["update"] if updates else []))
        self._add_assignments(table, node.get("cols"))
        self._add_assignments(table, updates)

    def _visit_merge(self, node: Node, scope: _Scope) -> None:
        clauses = [clause["MergeWhenClause"] for clause in node["mergeWhenClauses"]]
        kinds = [clause["commandType"].removeprefix("CMD_").lower() for clause in clauses]
        table = self._visit_write(node, scope, *({*kinds} - {"nothing"} or {"update"}))
        for kind, clause in zip(kinds, clauses, strict=True):
            self._add_assignments(table, clause.get("targetList", None if kind == "insert" else []))

    def _visit_copy(self, node: Node, scope: _Scope) -> None:
        if "filename" in node or node.get("is_program"):
            raise create_unsupported_error("COPY with a file or a program on the server; use STDIN or STDOUT")
        if "relation" in node:
            table = self._add_table(node["relation"], scope, "insert" if node.get("is_from") else "select")
            self.columns.update((table, name) for name in get_names(node.get("attlist", [])) or [ALL_COLUMNS])
        self._visit_fields(node, scope, "relation")

    def _visit_definition(self, node: Node, scope: _Scope, kind: str) -> None:
        commands = [command["AlterTableCmd"] for command in node.get("cmds", ())]
        if any(item.get("behavior") == "DROP_CASCADE" for item in (node, *commands)):
            raise create_unsupported_error("CASCADE, which reaches objects that the statement does not name")
        for command in commands:
            if command["subtype"] not in _PERMITTED_ALTERATIONS:
                raise create_unsupported_error(f"this form of ALTER TABLE ({command['subtype']})")
        if node.get("replace"):
            self._add_table(node["view"], scope, "alter")
        self._visit(node, scope._replace(kind=kind))

    def _visit_view(self, node: Node, scope: _Scope) -> None:
        """A write to a view is a write to its tables, so they need the kind `create` too."""
        self._visit_definition(node, scope, "create")
        self.accesses += [Access("create", access.table) for access in self.accesses]

    def _visit_drop(self, node: Node, scope: _Scope) -> None:
        if node["removeType"] not in _DROPPED_TYPES:
            raise create_unsupported_error(f"DROP of this kind of object ({node['removeType']})")
        names = (reversed(get_names(item["List"]["items"])) for item in node["objects"])
        relations = [dict(zip(("relname", "schemaname"), name, strict=False)) for name in names]
        self._visit_definition(node | {"objects": relations}, scope, "drop")

    def _visit_procedure_call(self, node: Node, scope: _Scope) -> None:
        self.kinds.add("call")
        self._visit_call(node["funccall"], scope)

    def _visit_call(self, node: Node, scope: _Scope) -> None:
        names = get_names(node["funcname"])
        if names[-1] != "set_config":
            self._add_function(names)
        elif (get_constant(node.get("args", [{}])[0]) or "").lower() not in HARMLESS_SETTINGS:
            raise create_unsupported_error("set_config of this setting")
        else:
            self._add_function([*names[:-1], "current_setting"])
        self._visit_fields(node, scope, "funcname")

    def _add_function(self, names: list[str]) -> None:
        if any("." in name for name in names):
            raise create_unsupported_error("a function whose name contains a dot")
        if (name := ".".join(names[-2:])).removeprefix("pg_catalog.") not in HARMLESS_FUNCTIONS:
            self.functions.add(name)

    def _visit_operator_name(self, nodes: Any, scope: _Scope) -> None:
        """Several node types have a field `name`. In the others it is not a list."""
        if type(nodes) is list and len(names := get_names(nodes)) > 1 and names[-2] != "pg_catalog":
            self._add_function(names)

    def _visit_indirection(self, node: Node, scope: _Scope) -> None:
        """`(value).name` is the call `name(value)` if `value` has no such field, which only the server knows."""
        for name in get_names(node["indirection"]):
            if name != "*" and name not in FUNCTION_COLUMNS:
                self._add_function([name])
        self._visit(node, scope)

    def _visit_function_in_from(self, node: Node, scope: _Scope) -> None:
        """The row of a function can be a scalar, so `alias.name` is a call unless `name` is certainly a column."""
        call, alias = node["functions"][0]["List"]["items"][0].get("FuncCall"), node.get("alias", {})
        function_name = get_names(call["funcname"])[-1] if call else None
        if (name := alias.get("aliasname", function_name)) is None:
            raise create_unsupported_error("an expression in FROM with no alias")
        columns = get_names(alias.get("colnames", []))
        columns += (definition["ColumnDef"]["colname"] for definition in node.get("coldeflist", ()))
        if not columns and function_name in ("unnest", "generate_series", "generate_subscripts"):
            columns = [name]
        self._function_columns[name] = self._function_columns.get(name, frozenset(columns)).intersection(columns)
        self._visit(node, scope)

    def _visit_join(self, node: Node, scope: _Scope) -> None:
        first_index = len(scope.tables)
        self._visit(node, scope)
        tables, alias = scope.tables[first_index:], node.get("alias", {})
        names = get_names(node.get("usingClause", []))
        if node.get("isNatural") or "colnames" in alias:
            names = [ALL_COLUMNS]
        self.columns.update((table, name) for table in tables for name in names)
        if alias:
            self._aliases[alias["aliasname"]].update(tables)

    def _visit_column(self, node: Node, scope: _Scope) -> None:
        *qualifiers, name = get_names(node["fields"])
        if not qualifiers and "A_Star" in node["fields"][0]:
            self.columns.update((table, ALL_COLUMNS) for table in scope.tables)
        else:
            self._references.add((qualifiers[-1] if qualifiers else None, name))

    def _visit_index_element(self, node: Node, scope: _Scope) -> None:
        self._references.add((None, node.get("name", "")))
        self._visit(node, scope)

    def _resolve_references(self) -> None:
        all_tables = {access.table for access in self.accesses}
        if len(all_tables) * len(self._references) > MAX_COLUMN_USES:
            raise ActionRefusedError(Reason.TOO_LARGE, "The statement names too many tables and columns. Split it.")
        for qualifier, name in self._references:
            if qualifier is None:
                self.columns.update((table, name) for table in all_tables)
                self.columns.update((table, ALL_COLUMNS) for table in self._aliases.get(name, ()))
                continue
            tables = self._aliases.get(qualifier, set())
            self.columns.update((table, name) for table in tables)
            self.qualified_columns.update((table, name) for table in (*tables, None))
            if name not in self._function_columns.get(qualifier, (name,)) and name not in {"*", *FUNCTION_COLUMNS}:
                self._add_function([name])


_HANDLERS: dict[str, Callable[[QueryAnalyzer, Any, _Scope], object]] = {
    "SelectStmt": QueryAnalyzer._visit_select,
    "InsertStmt": QueryAnalyzer._visit_insert,
    "UpdateStmt": lambda analyzer, node, scope: analyzer._visit_write(node, scope, "update"),
    "DeleteStmt": lambda analyzer, node, scope: analyzer._visit_write(node, scope, "delete"),
    "MergeStmt": QueryAnalyzer._visit_merge,
    "CopyStmt": QueryAnalyzer._visit_copy,
    "CallStmt": QueryAnalyzer._visit_procedure_call,
    "ExplainStmt": QueryAnalyzer._visit,
    "TruncateStmt": lambda analyzer, node, scope: analyzer._visit_definition(node, scope, "truncate"),
    "AlterTableStmt": lambda analyzer, node, scope: analyzer._visit_definition(node, scope, "alter"),
    **dict.fromkeys(
        ("CreateStmt", "CreateTableAsStmt", "IndexStmt"),
        lambda analyzer, node, scope: analyzer._visit_definition(node, scope, "create"),
    ),
    "ViewStmt": QueryAnalyzer._visit_view,
    "DropStmt": QueryAnalyzer._visit_drop,
    "FuncCall": QueryAnalyzer._visit_call,
    "method": lambda analyzer, nodes, _scope: analyzer._add_function(get_names(nodes)),
    **dict.fromkeys(("name", "operName", "useOp"), QueryAnalyzer._visit_operator_name),
    "A_Indirection": QueryAnalyzer._visit_indirection,
    "RangeFunction": QueryAnalyzer._visit_function_in_from,
    "JoinExpr": QueryAnalyzer._visit_join,
    "ColumnRef": QueryAnalyzer._visit_column,
    "IndexElem": QueryAnalyzer._visit_index_element,
}
