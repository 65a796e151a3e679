"""A `postgres` rule, with a user from Vault's database engine."""

import pytest

from tests.cluster.production.services import NAMESPACE

HOST = f"postgres.{NAMESPACE}.svc.cluster.local"
_SCHEMA = r"""
CREATE ROLE support;
CREATE DATABASE shop;
\connect shop
CREATE TABLE orders AS SELECT 7 AS id;
CREATE TABLE salaries AS SELECT 1 AS amount;
GRANT ALL ON orders, salaries TO support;
"""
_REQUIRE_PASSWORD = "sed -i '1i host shop all all scram-sha-256' /data/db/pg_hba.conf && pg_ctl reload -D /data/db"
_ENGINE = f"""
vault secrets enable database
vault write database/config/shop plugin_name=postgresql-database-plugin allowed_roles=support \
  connection_url='postgresql://postgres@{HOST}/postgres?sslmode=disable'
vault write database/roles/support db_name=shop default_ttl=1h \
  creation_statements="CREATE ROLE \\"{{{{name}}}}\\" LOGIN PASSWORD '{{{{password}}}}' IN ROLE support"
"""


@pytest.fixture(scope="module")
def agent(team, services, external):
    services.postgres.run("psql", "--host=127.0.0.1", "--username=postgres", "--set=ON_ERROR_STOP=1", input=_SCHEMA)
    services.postgres.run("sh", "-c", _REQUIRE_PASSWORD)
    external.run_vault_script(_ENGINE)
    source = {"mount": "database", "path": "creds/support", "key": "password", "dynamic": {}}
    rule = {"name": "orders", "hosts": [f"{HOST}:5432"], "tls": False, "databases": ["shop"], "credential": "db"}
    team.apply_policy(
        vault={"role": team.name},
        credentials=[{"name": "db", "vault": source, "inject": {"postgres": {"usernameKey": "username"}}}],
        postgres=[rule | {"statements": ["select"], "tables": ["public.orders"]}],
    )
    return team.launch_pods(team.make_pod(main={"image": services.image}))[0]


def run_psql(pod, script):
    return pod.run(
        "psql", "-At", "--no-password", "--host", HOST, "--username=anyone", "shop", input=script, check=False
    )


def test_agent_queries_as_vaults_user_with_no_password(agent, services):
    assert run_psql(agent, "SELECT id, current_user FROM orders").stdout.startswith("7|v-kubernet")
    assert "no password supplied" in run_psql(services.bastion, "SELECT 1").stderr


def test_other_statements_are_refused_and_the_connection_stays_usable(agent):
    result = run_psql(agent, "DROP TABLE orders; SELECT * FROM salaries; DELETE FROM orders; SELECT id FROM orders;")
    assert (result.stdout, result.stderr.count("ERROR:")) == ("7\n", 3), result.stderr
