import pytest

from outgate.decide import decide
from outgate.loader.documents import load_spec
from outgate.policy.findings import PolicyError
from outgate.protocols.postgres.authoring import build_statement
from outgate.state import State

CREDENTIAL = {"name": "db", "vault": {"mount": "kv", "path": "shop"}, "inject": {"postgres": {}}}
BASE = {"hosts": ["db.example.com"], "databases": ["shop"], "credential": "db"}
READ = BASE | {"name": "read", "statements": ["select"], "tables": ["public.orders", "public.customers"]}
WRITE = READ | {"name": "write", "statements": ["select", "insert", "update", "delete"], "class": "write"}


def compile_rules(*rules):
    return load_spec({"vault": {"role": "test"}, "credentials": [CREDENTIAL], "postgres": list(rules)})


def decide_sql(sql, *rules):
    return decide(compile_rules(*rules or [READ]), State(), build_statement("db.example.com/shop", sql), 0)


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT o.id, lower(c.email), count(*) FROM orders o JOIN shop.public.customers c USING (id) GROUP BY 1, 2",
        "WITH payroll AS (SELECT * FROM orders) SELECT * FROM payroll",
        "WITH RECURSIVE t AS (SELECT 1 UNION ALL SELECT 1 FROM t) SELECT * FROM t",
        "SELECT s.i, e.key FROM generate_series(1, 3) s(i), jsonb_each('{}') e",
        "EXPLAIN ANALYZE TABLE orders",
        "COPY (SELECT * FROM orders) TO STDOUT",
        "SELECT 1" + " + 1" * 100,
        "SELECT * FROM orders WHERE id IN (" + "1, " * 50_000 + "1)",
        "SELECT '" + "x," * 400_000 + "'",
        "SELECT set_config('jit', 'off', false), relname FROM pg_class, information_schema.tables",
        "SET client_encoding TO 'utf-8'",
        "RESET ALL",
        "",
    ],
    ids=lambda sql: sql[:50],
)
def test_read_is_allowed(sql):
    decision = decide_sql(sql)
    assert (decision.effect, decision.class_) == ("allow", "read")


@pytest.mark.parametrize(
    ("sql", "reason"),
    [
        ("WITH d AS (DELETE FROM orders RETURNING *) SELECT * FROM d", "no-rule"),
        ("WITH payroll AS (SELECT * FROM payroll) SELECT * FROM payroll", "no-rule"),
        ("SELECT (WITH payroll AS (SELECT 1) TABLE payroll), (TABLE payroll)", "no-rule"),
        ("SELECT * INTO customers FROM orders UNION SELECT * FROM orders", "no-rule"),
        ("EXPLAIN ANALYZE DELETE FROM orders", "no-rule"),
        ("SELECT * FROM orders FOR UPDATE", "no-rule"),
        ('SELECT * FROM "Orders"', "no-rule"),
        ('SELECT * FROM U&"p\\0061yroll"', "no-rule"),
        ("SELECT * FROM other.orders", "no-rule"),
        ("SELECT * FROM pg_stats", "no-rule"),
        ("SELECT query_to_xml('TABLE payroll', true, true, '')", "no-rule"),
        ("SELECT ('/etc/passwd'::text).pg_read_file", "no-rule"),
        ("SELECT f.pg_read_file FROM lower('/etc/passwd') f", "no-rule"),
        ("SELECT public.lower('a')", "no-rule"),
        ("SELECT 1 OPERATOR(other.+) 1", "no-rule"),
        ("SELECT 1 ORDER BY 1 LIMIT nextval('s')", "no-rule"),
        ("DO $$ BEGIN END $$", "uninspectable"),
        ("COPY orders TO PROGRAM 'id'", "uninspectable"),
        ("SET SESSION AUTHORIZATION postgres", "uninspectable"),
        ("SET search_path = other", "uninspectable"),
        ("SET search_path = public, other", "uninspectable"),
        ("SET standard_conforming_strings = off", "uninspectable"),
        ("SET NAMES 'SJIS'", "uninspectable"),
        ("SELECT set_config('ro' || 'le', 'postgres', false)", "uninspectable"),
        ("UPDATE pg_settings SET setting = 'off'", "uninspectable"),
        ("EXECUTE unknown", "uninspectable"),
        ("EXPLAIN EXECUTE unknown", "uninspectable"),
        ("NOTIFY channel, 'data'", "uninspectable"),
        ("SELECT 1\0; DROP TABLE orders", "malformed"),
        ("SELECT 1" + "+1" * 99_000, "too-large"),
        ("SELECT 1" + "+1" * 500_000, "too-large"),
        ("SELECT 1" + " UNION SELECT" * 70_000, "too-large"),
        ("SELECT " + "(" * 50_000, "malformed"),
    ],
    ids=lambda text: text[:50],
)
def test_statement_is_denied(sql, reason):
    assert decide_sql(sql).reason == reason


@pytest.mark.parametrize(
    ("sql", "effect"),
    [
        ("SELECT id, count(*), c.email FROM customers c", "allow"),
        ("SELECT o.* FROM orders o JOIN customers c ON c.id = o.id", "allow"),
        ("SELECT * FROM (SELECT id FROM customers) c", "allow"),
        ("SELECT * FROM customers", "deny"),
        ("TABLE customers", "deny"),
        ("COPY customers TO STDOUT", "deny"),
        ("SELECT id FROM customers WHERE ssn LIKE '1%'", "deny"),
        ("SELECT c::text FROM customers c", "deny"),
        ("SELECT c.to_json FROM customers c", "deny"),
        ("SELECT z FROM customers c(x, y, z)", "deny"),
        ("SELECT j.* FROM (customers CROSS JOIN orders) j", "deny"),
        ("SELECT id FROM customers NATURAL JOIN (SELECT '1' AS ssn) guess", "deny"),
        ("UPDATE customers SET note = '' RETURNING *", "deny"),
        ("INSERT INTO customers (id) VALUES (1) ON CONFLICT (id) DO UPDATE SET note = customers.ssn", "deny"),
    ],
)
def test_denied_column_binds_later_rules(sql, effect):
    assert decide_sql(sql, READ | {"denyColumns": ["public.customers.ssn"]}, WRITE).effect == effect


@pytest.mark.parametrize("restriction", [{"effect": "approve"}, {"labels": ["sensitive"]}, {"maxRows": 1}])
def test_extra_table_does_not_avoid_a_stricter_rule(restriction):
    rules = READ | restriction, READ | {"name": "all", "tables": ["public.*"]}
    assert decide_sql("SELECT * FROM orders, other", *rules).effect == "deny"
    assert decide_sql("SELECT * FROM other", *rules).rule.name == "all"


def test_deny_rule_matches_any_part_of_a_statement():
    rules = WRITE, {"name": "keep", "hosts": BASE["hosts"], "effect": "deny", "statements": ["delete"]}
    merge = "MERGE INTO orders USING customers ON true WHEN MATCHED THEN "
    assert decide_sql(merge + "DELETE", *rules).reason == "rule-denies"
    assert decide_sql(merge + "UPDATE SET id = 1", *rules).class_ == "write"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"statements": ["delete"]}, "must state its class"),
        ({"statements": ["delete"], "class": "read"}, "class read is read-only"),
        ({"tables": ["orders"]}, "write schema.table"),
        ({"functions": ["pg_catalog.set_config"]}, "could change the role"),
        ({"settings": {"role": "x"}}, "not a custom setting"),
        ({"denyColumns": ["public.custmers.ssn"]}, "is in no table"),
    ],
)
def test_invalid_rule_is_rejected(fields, message):
    with pytest.raises(PolicyError, match=message):
        compile_rules(READ | fields)
