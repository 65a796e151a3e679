"""A real API server validates the injected pod, and computes its QoS class."""

import pytest

from outgate.loader.documents import load_spec
from outgate_operator.config import InstallConfig
from outgate_operator.pods.injection import inject_pod

POLICY = load_spec({"serviceAccounts": ["agent"]}).spec
SMALL, TINY = {"cpu": "20m", "memory": "48Mi"}, {"cpu": "10m", "memory": "32Mi"}


@pytest.mark.parametrize(
    ("container_resources", "pod_resources", "qos_class"),
    [
        ({"limits": SMALL}, None, "Guaranteed"),
        ({"limits": SMALL, "requests": SMALL}, None, "Guaranteed"),
        ({"limits": SMALL, "requests": TINY}, None, "Burstable"),
        ({}, {"limits": SMALL}, "Guaranteed"),
        ({}, {"limits": SMALL, "requests": TINY}, "Burstable"),
        ({"requests": TINY}, {"limits": {"memory": "48Mi"}}, "Burstable"),
        ({"limits": SMALL}, {"limits": SMALL, "requests": SMALL}, "Guaranteed"),
    ],
)
def test_injected_pod_is_valid_and_keeps_its_qos_class(operator, container_resources, pod_resources, qos_class):
    container = {"name": "agent", "image": "agent", "resources": container_resources}
    spec = {"serviceAccountName": "agent", "containers": [container], "resources": pod_resources}
    original = {"metadata": {"name": "resources"}, "spec": spec}
    for pod in (original, inject_pod(original, "p", POLICY, InstallConfig(), None).pod):
        assert (
            operator.call("POST", "/api/v1/namespaces/default/pods?dryRun=All", pod)["status"]["qosClass"] == qos_class
        )
