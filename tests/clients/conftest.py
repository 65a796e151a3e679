from tests.support.postgres import postgres_fixture  # noqa: F401
from tests.support.vault import kubernetes_fixture, vault_fixture  # noqa: F401
