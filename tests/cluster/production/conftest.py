"""A production configuration: two review replicas on PostgreSQL, with Slack and OIDC login.

These tests upgrade the shared Helm release and do not revert it, so they run after the other cluster tests.
"""

from pathlib import Path

import pytest

from tests.cluster.production.node import LabNode
from tests.cluster.production.services import start_production_services

DASHBOARDS = Path(__file__).with_name("test_dashboards.py")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path == DASHBOARDS)


@pytest.fixture(scope="session")
def services(cluster, external, release, tmp_path_factory):
    with start_production_services(cluster, external, release, tmp_path_factory.mktemp("services")) as instance:
        yield instance


@pytest.fixture(scope="session")
def node(cluster):
    return LabNode(cluster)
