from contextlib import nullcontext

import pytest
from psycopg import errors

from outgate.task import Task


@pytest.mark.parametrize(
    ("lookup", "is_vouched"),
    [
        ("SELECT email FROM customers WHERE id = 1", True),
        ("SELECT * FROM customers WHERE id = 1 LIMIT 5", True),
        ("SELECT email FROM customers WHERE id < 2", False),
        ("SELECT lower(email) AS email FROM customers WHERE id = 1", False),
        ("WITH customers AS (SELECT email FROM customers) SELECT email FROM customers", False),
    ],
)
async def test_column_vouches_for_a_guarded_write(deployment, database, lookup, is_vouched):
    write = database.create_write_rule(statements=["update"], guard=["public.orders.item"], hold="0s")
    await deployment.start(database.create_rule(vouches=["public.customers.email"]), write, task=Task(params={"id": 1}))
    connection = await deployment.connect_psycopg()
    await connection.execute(lookup)
    with nullcontext() if is_vouched else pytest.raises(errors.InsufficientPrivilege, match="approval-pending"):
        await connection.execute("UPDATE orders SET item = %s", ["ann@example.test"])
    assert ("ann@example.test" in database.fetch_column("SELECT item FROM orders")) == is_vouched


@pytest.mark.parametrize(
    ("other_read", "is_held"),
    [
        ("SELECT item FROM orders", False),
        ("SELECT 1 FROM customers WHERE id = 2", True),
        ("SELECT email FROM customers", True),
        ("SELECT email FROM customers WHERE id = 1 OR true", True),
    ],
)
async def test_rows_go_only_to_their_owner(deployment, database, other_read, is_held):
    fields = {"vouches": ["public.customers.email"], "owner": ["public.customers.id"], "labels": ["sensitive"]}
    write = database.create_write_rule(
        statements=["update"], guard=["public.orders.item"], hold="0s", accepts=["sensitive"]
    )
    await deployment.start(database.create_rule(**fields), write, task=Task(params={"id": 1}))
    connection = await deployment.connect_psycopg()
    await connection.execute("SELECT email FROM customers WHERE id = %s", [1])
    await connection.execute(other_read)
    with pytest.raises(errors.InsufficientPrivilege, match="approval-pending") if is_held else nullcontext():
        await connection.execute("UPDATE orders SET item = %s", ["ann@example.test"])
