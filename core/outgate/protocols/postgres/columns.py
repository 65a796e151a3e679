"""Relates a statement's values to table columns: those that it writes or selects by, and those that it returns.

Only plain forms are recognized. In any other, a guard finds an unvouched value and a result vouches for nothing.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from outgate.protocols.postgres.action import PostgresAction
from outgate.protocols.postgres.parser import Node, get_constant, get_names, parse_sql
from outgate.protocols.postgres.queries import QueryAnalyzer, Table, resolve_table

# A cast to one of these types, with no length, does not turn one vouched value into another.
_PLAIN_TYPES = frozenset({"text", "varchar", "int2", "int4", "int8", "numeric", "uuid"})


class Column(NamedTuple):
    table: Table
    name: str

    def __str__(self) -> str:
        return f"{self.table}.{self.name}"


def _parse_root(action: PostgresAction) -> tuple[str, Node]:
    [(node_type, node)] = parse_sql(action.sql.encode())[0]["stmt"].items()
    return node_type, node


def find_column_values(action: PostgresAction, column: Column) -> list[str | None]:
    """Return the values that `action` assigns to `column` or restricts it to. None is any other expression."""
    if all(access.table != column.table for access in action.get_statement().accesses):
        return []
    node_type, node = _parse_root(action)
    if node_type not in ("InsertStmt", "UpdateStmt", "DeleteStmt", "SelectStmt"):
        return [None]
    relations = [node["relation"]] if "relation" in node else list(_iterate_relations(node.get("fromClause", [])))
    relation = next((item for item in relations if item and resolve_table(item) == column.table), None)
    use_count = sum(access.table == column.table for access in QueryAnalyzer({node_type: node}).accesses)
    if relation is None or use_count != 1 or "colnames" in relation.get("alias", {}) or None in relations:
        return [None]
    if node_type == "InsertStmt":
        expressions = _find_inserted_expressions(node, column.name)
    else:
        qualifier = relation.get("alias", {}).get("aliasname", relation["relname"])
        expressions = list(_find_compared_expressions(node.get("whereClause", {}), qualifier, column.name))
        targets = [target["ResTarget"] for target in node["targetList"]] if node_type == "UpdateStmt" else []
        expressions += (
            {} if "indirection" in target else target["val"] for target in targets if target["name"] == column.name
        )
    return [_evaluate_expression(expression, action) for expression in expressions] or [None]


def _iterate_relations(items: Sequence[Node]) -> Iterator[Node | None]:
    """Yield the tables of a FROM clause, and None for each item that could rename, merge or compute a column."""
    for item in items:
        if (join := item.get("JoinExpr")) and not join.keys() & {"alias", "usingClause", "isNatural"}:
            yield from _iterate_relations([join["larg"], join["rarg"]])
        else:
            relation = item.get("RangeVar")
            yield None if relation is None or "colnames" in relation.get("alias", {}) else relation


def _find_inserted_expressions(node: Node, name: str) -> list[Node]:
    targets = [target["ResTarget"] for target in node.get("cols", ())]
    rows = [row["List"]["items"] for row in node.get("selectStmt", {}).get("SelectStmt", {}).get("valuesLists", ())]
    # `(row).*` expands to several values, which shifts the later ones.
    return [
        row[index] if len(row) == len(targets) and "indirection" not in target and "A_Star" not in str(row) else {}
        for index, target in enumerate(targets)
        if target["name"] == name
        for row in rows
    ]


def _find_compared_expressions(condition: Node, qualifier: str, name: str) -> Iterator[Node]:
    """Yield the right-hand sides of `name = ...` and `name IN (...)`, if every matching row satisfies them."""
    if condition.get("BoolExpr", {}).get("boolop") == "AND_EXPR":
        for argument in condition["BoolExpr"]["args"]:
            yield from _find_compared_expressions(argument, qualifier, name)
    elif (comparison := condition.get("A_Expr")) and get_names(comparison["name"]) == ["="]:
        names = get_names(comparison.get("lexpr", {}).get("ColumnRef", {}).get("fields", []))
        if names in ([name], [qualifier, name]) and comparison["kind"] in ("AEXPR_OP", "AEXPR_IN"):
            yield from comparison["rexpr"].get("List", {}).get("items", [comparison["rexpr"]])


def _evaluate_expression(expression: Node, action: PostgresAction) -> str | None:
    if cast := expression.get("TypeCast"):
        type_name = cast["typeName"]
        if get_names(type_name["names"])[-1] not in _PLAIN_TYPES or type_name.keys() & {"typmods", "arrayBounds"}:
            return None
        expression = cast["arg"]
    if 0 < (number := expression.get("ParamRef", {}).get("number", 0)) <= len(action.parameters):
        return action.parameters[int(number) - 1].decode_text()
    return get_constant(expression)


def find_result_names(action: PostgresAction) -> list[str] | None:
    """Return the names of the result's fields, or None if a `*` leaves them to the server."""
    targets = [target["ResTarget"] for target in _parse_root(action)[1].get("targetList", ())]
    names = [
        target.get("name") or (get_names(target["val"].get("ColumnRef", {}).get("fields", [])) or [""])[-1]
        for target in targets
    ]
    return None if "*" in names else names


def find_owner_values(action: PostgresAction, columns: Sequence[Column]) -> set[str | None]:
    """Return the values that `action` restricts the owner `columns` to. None stands for rows of any owner."""
    tables = {access.table for access in action.get_statement().accesses}
    if not (read_columns := [column for column in columns if column.table in tables]):
        return set()
    if _parse_root(action)[0] != "SelectStmt":
        return {None}
    return {value for column in read_columns for value in find_column_values(action, column)}


def find_result_indexes(action: PostgresAction, columns: Sequence[Column], field_names: Sequence[str]) -> list[int]:
    """Return the indexes of the result's fields that come unchanged from one of `columns`."""
    node_type, node = _parse_root(action)
    relations = list(_iterate_relations(node.get("fromClause", [])))
    if node_type != "SelectStmt" or "withClause" in node or None in relations:
        return []
    tables = {
        item.get("alias", {}).get("aliasname", item["relname"]): resolve_table(item) for item in relations if item
    }
    values = [target["ResTarget"]["val"] for target in node.get("targetList", ())]
    references = [get_names(value.get("ColumnRef", {}).get("fields", [])) for value in values]
    if references == [["*"]] and len(relations) == 1:
        references = [[name] for name in field_names]
    elif "A_Star" in str(values) or len(tables) != len(relations):
        return []
    # The server rejects an unqualified name that two tables have.
    return [
        index
        for index, names in enumerate(references)
        if any(
            names in ([column.name], [alias, column.name])
            for column in columns
            for alias, table in tables.items()
            if table == column.table
        )
    ]


def find_steering_values(action: PostgresAction) -> Iterator[tuple[str, str | None]]:
    """Yield the literals and parameters that could select a query's rows, each with the names that it is compared to.

    A row count, an output position and a flag select no particular record.
    """
    _, root = _parse_root(action)
    tables = " ".join(access.table.name for access in action.get_statement().accesses)
    pending: list[tuple[str, object]] = [(tables, child) for key, child in root.items() if key != "limitCount"]
    while pending:
        name, node = pending.pop()
        if isinstance(node, list):
            pending += ((name, child) for child in node)
        elif not isinstance(node, dict) or "A_Const" in node.get("SortBy", {}).get("node", {}):
            continue
        elif "A_Const" in node or "ParamRef" in node:
            if not node.get("A_Const", {}).keys() & {"boolval", "isnull"}:
                yield name, _evaluate_expression(node, action)
        else:
            names = get_names(node.get("lexpr", {}).get("ColumnRef", {}).get("fields", []))
            pending += ((f"{tables} {names[-1]}" if names else name, child) for child in node.values())
