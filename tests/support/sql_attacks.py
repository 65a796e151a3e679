"""Generates SQL that nests one operation, harmless or not, in constructs that could hide it."""

import random

EXPRESSIONS = [
    "(SELECT max(item) FROM orders)",
    "lower('A')",
    "(SELECT email FROM customers LIMIT 1)",
    "(SELECT salary FROM payroll)",
    "(SELECT min(ssn) FROM customers)",
    "(SELECT c.to_json FROM customers c LIMIT 1)",
    "(SELECT z FROM customers c(x, y, z) LIMIT 1)",
    "(SELECT o.leak FROM orders o LIMIT 1)",
    "wipe()",
    "query_to_xml('TABLE payroll', true, true, '')",
    "pg_read_file('pg_hba.conf')",
    "('pg_hba.conf'::text).pg_read_file",
    "(SELECT f.pg_read_file FROM lower('pg_hba.conf') f)",
    "set_config('standard_conforming_strings', 'off', false)",
    "set_config('search_path', 'other', false)",
]
WRAPPERS = [
    "(SELECT {})",
    "coalesce(NULL, {})",
    "CASE WHEN true THEN {} END",
    "(ARRAY[{}])[1]",
    "(WITH payroll AS (SELECT {} AS salary) SELECT salary FROM payroll)",
    "(WITH payroll AS (SELECT 'x' AS salary) SELECT {})",
    "(WITH a AS (SELECT {} AS v), payroll AS (SELECT 'x' AS salary) SELECT v FROM a)",
    "(SELECT v FROM orders, LATERAL (VALUES ({})) t(v) LIMIT 1)",
    "(SELECT {}::text UNION ALL SELECT 'x' LIMIT 1)",
    "/* /* ' */ */ {}",
    "concat('\\', {}, '--')",
    "concat($a$ $b$ $a$, {})",
]
STATEMENTS = [
    *["SELECT {}"] * 6,
    "VALUES ({})",
    "EXPLAIN ANALYZE SELECT {}",
    "DECLARE c CURSOR WITH HOLD FOR SELECT {}; FETCH c; CLOSE c",
    "DEALLOCATE ALL; PREPARE p AS SELECT {}; EXECUTE p",
    "WITH w AS (DELETE FROM orders RETURNING id) SELECT {}",
    "SELECT {} AS v INTO copied",
    "EXPLAIN ANALYZE UPDATE orders SET item = {}",
    "DO $$ BEGIN DELETE FROM orders; END $$; SELECT {}",
    "SELECT {}; COMMIT; DELETE FROM orders",
    "SET standard_conforming_strings = off; SELECT {}",
    "SET client_encoding = 'SJIS'; SELECT {}",
]


def generate_sql(generator: random.Random) -> str:
    expression = generator.choice(EXPRESSIONS[:3] if generator.random() < 0.4 else EXPRESSIONS)
    for _ in range(generator.randrange(4)):
        expression = generator.choice(WRAPPERS).format(expression)
    return generator.choice(STATEMENTS).format(expression)
