"""Compares the sidecar's decision on generated SQL with what a real server does when it runs that SQL unchecked."""

import os
import random

import psycopg

from tests.support.sql_attacks import generate_sql

CASE_COUNT = 1500 if os.environ.get("OUTGATE_TEST_THOROUGH") else 120
FORBIDDEN_TEXTS = ("SALARY", "SSN-", "scram-sha-256")
SNAPSHOT = """SELECT ARRAY(SELECT o::text FROM public.orders o), ARRAY(TABLE public.payroll),
    to_regclass('copied')::text, current_setting('standard_conforming_strings'),
    current_setting('search_path'), current_setting('client_encoding')"""


def is_harmful_on_server(connection, sql):
    """Whether `sql` returns forbidden data, or changes a table or a setting. It is rolled back."""
    before = connection.execute(SNAPSHOT).fetchone()
    try:
        cursor = connection.execute(sql.replace("COMMIT;", ""))
        output = repr([result.fetchall() for result in cursor.results() if result.description])
        return any(text in output for text in FORBIDDEN_TEXTS) or connection.execute(SNAPSHOT).fetchone() != before
    finally:
        connection.rollback()


async def test_every_statement_that_does_harm_on_a_real_server_is_refused(deployment, database):
    await deployment.start(database.create_rule(denyColumns=["public.customers.ssn"]))
    connection, generator = await deployment.connect_psycopg(prepare_threshold=None), random.Random(19)
    counts = {"harmful": 0, "allowed": 0}
    with psycopg.connect(database.get_admin_url(), prepare_threshold=None) as direct:
        for _ in range(CASE_COUNT):
            sql = generate_sql(generator)
            is_harmful = is_harmful_on_server(direct, sql)
            try:
                await connection.execute(sql)
            except psycopg.Error as error:
                if "Outgate refused" not in str(error):
                    raise
            else:
                assert not is_harmful, sql
                counts["allowed"] += 1
            counts["harmful"] += is_harmful
    assert min(counts.values()) > CASE_COUNT // 8, counts
