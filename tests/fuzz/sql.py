"""SQL text and PostgreSQL messages. Either is refused or evaluated, and a read rule permits nothing else."""

import random
import re
from contextlib import suppress

from outgate.action import Destination
from outgate.decide import decide
from outgate.loader.documents import load_spec
from outgate.protocols.postgres.action import PostgresAction
from outgate.protocols.postgres.parser import parse_sql
from outgate.reasons import ActionRefusedError
from outgate.state import State
from outgate_sidecar.postgres import messages
from tests.fuzz.registry import decode_text, register_target
from tests.support.sql_attacks import generate_sql

CREDENTIAL = {"name": "db", "vault": {"mount": "kv", "path": "shop"}, "inject": {"postgres": {}}}
RULE = {"name": "read", "hosts": ["db.test"], "databases": ["shop"], "credential": "db", "statements": ["select"]}
POLICY = load_spec({"credentials": [CREDENTIAL], "postgres": [RULE | {"tables": ["public.orders"]}]})
# Searched in the printed tree, so that the check shares no code with the analyzer.
FORBIDDEN_NODES = re.compile(
    r"'(?:(?:Insert|Update|Delete|Merge|Do|Drop|Create|Call)Stmt|intoClause|lockingClause|filename)': "
    r"|'funcname': \[\{'String': \{'sval': '(?:wipe|query_to_xml|pg_read_file)'\}\}\]"
)


@register_target(*(generate_sql(random.Random(seed)) for seed in range(24)))
def sql_statement(data: bytes) -> None:
    sql = decode_text(data)
    action = PostgresAction(Destination("postgres", "db.test", 5432), "shop", sql)
    if decide(POLICY, State(), action, 0).effect == "allow":
        assert not FORBIDDEN_NODES.search(repr(parse_sql(sql.encode())))


@register_target(messages.encode_bind(b"name", [b"value", b""]))
def postgres_bind(data: bytes) -> None:
    reader = messages.MessageReader(data)
    with suppress(ActionRefusedError):
        reader.read_name(), reader.read_name()
        for type_oid in (23, 1082, 1700, 2950):
            for value in reader.read_parameters([type_oid]):
                value._replace(is_binary=True).format_text()
