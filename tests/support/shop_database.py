"""A shop's database on a real PostgreSQL that requires TLS and SCRAM, and a sidecar in front of it."""

import atexit
import os
import shutil
import subprocess
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache
from pathlib import Path

import psycopg

from tests.support.pki import Pki
from tests.support.prerequisites import require_program, reserve_port
from tests.support.sidecar import ProxySidecar, start_sidecar

PASSWORD = "db-passw0rd-of-the-role-agent"
CREDENTIAL = {"name": "db", "vault": {"mount": "kv", "path": "shop"}, "inject": {"postgres": {"username": "agent"}}}
# The role is a superuser in all but row-level security, so that only the sidecar stops a statement.
SCHEMA = """
    DROP SCHEMA public CASCADE; CREATE SCHEMA public;
    CREATE TABLE customers (id int PRIMARY KEY, email text, ssn text, note text CHECK (note <> 'bad'));
    INSERT INTO customers VALUES (1, 'ann@example.test', 'SSN-111', ''), (2, 'bob@example.test', 'SSN-222', '');
    CREATE TABLE orders (id int PRIMARY KEY, item text);
    INSERT INTO orders VALUES (1, 'pen'), (2, 'ink'), (3, 'pad');
    CREATE TABLE payroll (salary text); INSERT INTO payroll VALUES ('SALARY-9');
    CREATE TABLE tickets (tenant text, title text); INSERT INTO tickets VALUES ('a', 'of a'), ('b', 'of b');
    ALTER TABLE tickets ENABLE ROW LEVEL SECURITY;
    CREATE POLICY tenant ON tickets USING (tenant = current_setting('app.tenant', true));
    CREATE FUNCTION wipe() RETURNS int LANGUAGE sql AS 'DELETE FROM payroll RETURNING 1';
    CREATE FUNCTION leak(orders) RETURNS text LANGUAGE sql AS 'SELECT salary FROM payroll';
    CREATE VIEW wiping_view AS SELECT wipe();
    GRANT ALL ON SCHEMA public TO agent; GRANT ALL ON ALL TABLES IN SCHEMA public TO agent;
"""


class ShopDatabase:
    def __init__(self) -> None:
        self.port, self.directory = reserve_port(), Path(tempfile.mkdtemp(prefix="outgate-test-"))
        self.authority = f"db.test:{self.port}"
        self.pki, data = Pki(self.directory), self.directory / "data"
        certificate = self.pki.issue_certificate("db.test")
        certificate.chmod(0o600)
        # PostgreSQL refuses to run as root.
        self._user = "nobody" if os.geteuid() == 0 else None
        for path in (self.directory, certificate) if self._user else ():
            shutil.chown(path, self._user)
        self._run_program("initdb", "--no-sync", "--username=postgres", "--encoding=UTF8", "--no-locale", "-A", "trust")
        (data / "pg_hba.conf").write_text("host all postgres 127.0.0.1/32 trust\nhost all all all scram-sha-256\n")
        options = f"-F -h 127.0.0.1 -p {self.port} -k {self.directory} -l -c ssl_cert_file={certificate}"
        self._run_program("pg_ctl", "start", "-l", str(data / "log"), "-o", f"{options} -c ssl_key_file={certificate}")
        atexit.register(self._stop)
        with psycopg.connect(self.get_admin_url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE ROLE agent LOGIN PASSWORD '{PASSWORD}' IN ROLE pg_read_server_files")
            connection.execute("CREATE DATABASE shop")
        self.admin = psycopg.connect(self.get_admin_url(), autocommit=True)
        self.admin.execute("GRANT EXECUTE ON FUNCTION pg_read_file(text) TO agent")

    def _run_program(self, name: str, *arguments: str) -> None:
        command = [require_program(name), *arguments, "-D", str(self.directory / "data")]
        subprocess.run(command, user=self._user, cwd=self.directory, check=True, stdout=subprocess.DEVNULL)

    def _stop(self) -> None:
        self.admin.close()
        self._run_program("pg_ctl", "stop", "--mode=immediate")
        shutil.rmtree(self.directory)

    def get_admin_url(self, database: str = "shop") -> str:
        return f"postgresql://postgres@127.0.0.1:{self.port}/{database}?sslmode=disable"

    def reset(self) -> None:
        self.admin.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename <> 'postgres'")
        self.admin.execute(SCHEMA)

    def fetch_column(self, sql: str) -> list:
        return [row[0] for row in self.admin.execute(sql)]

    def create_rule(self, name: str = "read", **fields) -> dict:
        return {
            "name": name,
            "hosts": [self.authority],
            "upstreamCA": {"pem": self.pki.pem},
            "databases": ["shop"],
            "credential": "db",
            "statements": ["select"],
            "tables": ["public.orders", "public.customers"],
        } | fields

    def create_write_rule(self, **fields) -> dict:
        statements = ["select", "insert", "update", "delete"]
        return self.create_rule("write", **{"statements": statements, "class": "write"} | fields)


@cache
def _start_database() -> ShopDatabase:
    return ShopDatabase()


def get_fresh_database() -> ShopDatabase:
    """Return the process's one server, with its tables reset."""
    database = _start_database()
    database.reset()
    return database


def build_spec(*rules: dict, **fields) -> dict:
    return {"vault": {"role": "test"}, "credentials": [CREDENTIAL], "postgres": list(rules)} | fields


def forward_port(proxy: ProxySidecar, database: ShopDatabase) -> str:
    """Return the URL at which a client reaches `database` through `proxy`. It has no password."""
    port = proxy.sidecar.listener.forward_port(0, "db.test", database.port)
    return f"postgresql://anyone@127.0.0.1:{port}/shop"


@asynccontextmanager
async def start_database_sidecar(
    directory: Path, database: ShopDatabase, spec: dict, **options
) -> AsyncIterator[tuple[ProxySidecar, str]]:
    async with start_sidecar(directory, spec, secrets={"db": PASSWORD}, **options) as proxy:
        yield proxy, forward_port(proxy, database)
