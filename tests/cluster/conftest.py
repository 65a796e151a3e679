"""All tests share one cluster, its external services and one Helm release. Each module uses its own namespaces.

A module that sets `CAPTURES` runs in each of those capture modes. In `node` mode, its namespace enforces the
`restricted` Pod Security level.
"""

import os
from pathlib import Path

import pytest

from tests.cluster.cluster import Cluster, LabCluster, Namespace, make_manifest
from tests.cluster.deployment import RESTRICTED, HelmRelease, TeamNamespace, remove_installation
from tests.cluster.external_services import SYSTEM_NAMESPACE, ZONE, ExternalServices
from tests.support.pki import Pki


def pytest_generate_tests(metafunc):
    if captures := getattr(metafunc.module, "CAPTURES", None):
        modes = captures[:1] if getattr(metafunc.function, "once", False) else captures
        metafunc.parametrize("capture", modes, indirect=True, scope="module")


def _get_sort_key(item):
    """Order the tests so that the capture mode changes once, in test_node.py, and subdirectories run last."""
    directory = Path(__file__).parent
    if item.path.name in ("test_install_guide.py", "test_upgrade.py"):  # They need a cluster without a release.
        return -1, ""
    node = hasattr(item, "callspec") and item.callspec.params.get("capture") == "node"
    if item.path.parent != directory:
        return 3 if item.path.is_relative_to(directory) else 0, ""
    return (2, item.path.name) if node else (int(item.path.name == "test_node.py"), "")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.cluster)
            # The first test's timeout includes building the image and starting the cluster.
            item.add_marker(pytest.mark.timeout(900))
    yield
    items.sort(key=_get_sort_key)


@pytest.fixture(scope="session")
def cluster():
    with (Cluster if "OUTGATE_TEST_KUBECONFIG" in os.environ else LabCluster).open() as instance:
        existing = instance.kubectl("get", "namespace", SYSTEM_NAMESPACE, "--ignore-not-found", "--output=name").stdout
        assert not existing, f"the tests need a cluster without the namespace {SYSTEM_NAMESPACE}"
        yield instance


@pytest.fixture(scope="session")
def installed(cluster, tmp_path_factory):
    external = ExternalServices(Namespace(cluster, "outgate-test-world"), Pki(tmp_path_factory.mktemp("pki")))
    release = HelmRelease(cluster, external)
    try:
        release.apply(
            make_manifest("Namespace", SYSTEM_NAMESPACE, labels={"outgate.dev/test": "true", **RESTRICTED}),
            make_manifest("Namespace", external.namespace.name, labels={"outgate.dev/test": "true"}),
            make_manifest("Secret", "on-call", stringData={"secret": external.webhook_secret, "ca": external.pki.pem}),
        )
        external.namespace.kubectl("wait", "serviceaccount/default", "--for=create")
        external.start()
        release.helm("install")
        external.finish_starting()
        release.wait_for_rollout()
        yield external, release
    finally:
        if cluster.is_persistent:
            cluster.forward_dns_zone(ZONE, None)
            remove_installation(cluster)


@pytest.fixture(scope="session")
def external(installed):
    return installed[0]


@pytest.fixture(scope="session")
def release(installed):
    return installed[1]


@pytest.fixture(scope="module")
def create_team(cluster, external):
    teams = []

    def create_team(labels=None):
        teams.append(TeamNamespace(cluster, external, labels))
        return teams[-1]

    yield create_team
    for team in teams:
        cluster.kubectl("delete", "namespace", team.name, "--wait=false")


@pytest.fixture(scope="module")
def capture(request, release):
    if mode := getattr(request, "param", None):
        release.set_capture_mode(mode)
    return mode


@pytest.fixture(scope="module")
def team(create_team, capture):
    return create_team(RESTRICTED if capture == "node" else None)
